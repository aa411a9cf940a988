// What a worker has imported of this process: the export buffer, and events.
//
// No caller waits for an import. The first event and the buffer show whether IPC is
// possible, and later events are imported by a frame that goes ahead of their first use.

#include "gpu.h"

typedef struct Imports {
	enum { TRYING_EVENT, MAKING_BUFFER, TRYING_BUFFER, BY_IPC, BY_HOST } state;
	Inbox *trial;
	uint64_t buffer;
	VECTOR(uint64_t) events; // by a marker's index; 0 if it has not been imported
} Imports;

static uint64_t post_import(Connection *c, const Gpu *gpu, const void *handle, bool is_event) {
	size_t start = frame_begin(c, IMPORT, 4);
	put_uint(&c->out, ++c->last_id);
	put_blob(&c->out, handle, sizeof(tf_memory_handle));
	put_bool(&c->out, is_event);
	put_text(&c->out, gpu->uuid, strlen(gpu->uuid));
	frame_end(c, start);
	return c->last_id;
}

static uint64_t import_event(Connection *c, const Marker *m) {
	Imports *im = c->imports;
	while (im->events.count <= m->index) PUSH(im->events, 0);
	if (!im->events.at[m->index]) im->events.at[m->index] = post_import(c, m->gpu, &m->handle, true);
	return im->events.at[m->index];
}

static Inbox *expect_reply(Connection *c, uint64_t id) {
	Inbox *call = inbox_new(c, id, true);
	check_alloc(call);
	return call;
}

// give_up_ipc takes over the reference to why.
static void give_up_ipc(Connection *c, PyObject *why) {
	c->imports->state = BY_HOST;
	note(c, "it copies its GPU tensors itself, since CUDA IPC is not possible: %U", why);
	Py_DECREF(why);
}

static void try_event(Connection *c, Gpu *gpu) {
	if (!PyUnicode_GetLength(c->gpu)) return give_up_ipc(c, PyUnicode_FromString("the worker runs in CPU mode"));
	tf_result failure;
	Marker *m = marker_take(gpu, true, &failure);
	if (!m) return give_up_ipc(c, explain(failure));
	c->imports->trial = expect_reply(c, import_event(c, m));
	marker_recycle(m);
}

static void read_trial(Connection *c) {
	Imports *im = c->imports;
	PyObject *failure = inbox_failure(im->trial);
	if (failure)
		give_up_ipc(c, Py_NewRef(PyTuple_GetItem(failure, 1)));
	else
		im->state = im->state == TRYING_EVENT ? MAKING_BUFFER : BY_IPC;
	inbox_discard(im->trial);
	im->trial = NULL;
}

static void try_buffer(Connection *c, Staging *s) {
	Imports *im = c->imports;
	Making state = staging_prepare(s);
	if (state == FAILED) give_up_ipc(c, explain(s->failure));
	if (state != READY) return;
	im->state = TRYING_BUFFER;
	im->trial = expect_reply(c, im->buffer = post_import(c, s->gpu, &s->handle, false));
}

Staging *imports_staging(Connection *c, Gpu *gpu, PyObject **failure) {
	if (!c->imports) {
		c->imports = zeroed(sizeof(Imports));
		try_event(c, gpu);
	}
	Imports *im = c->imports;
	if (im->trial && im->trial->items.count) read_trial(c);
	if (im->state == MAKING_BUFFER) try_buffer(c, &gpu->staging[false]);
	if (im->state == BY_IPC) return &gpu->staging[false];
	if (im->state != BY_HOST) return NULL;

	Staging *s = &gpu->staging[true];
	Making state = staging_prepare(s);
	if (state == FAILED) {
		PyObject *why = explain(s->failure);
		*failure = new_failure("device", "sending from cuda:%d needs %d MiB of pinned memory: %U", gpu->ordinal,
				       (int)(STAGING_SIZE / MIB), why);
		Py_DECREF(why);
		s->state = UNASKED; // the next send tries again
	}
	return state == READY ? s : NULL;
}

typedef struct {
	uint64_t position, import, offset, size;
} Range;

Inbox *imports_pull(Connection *c, uint64_t send, Marker *m, const Pieces *pieces) {
	VECTOR(Range) ranges = {0};
	for (const Piece *p = pieces->at; p < pieces->at + pieces->count; p++) {
		Range next = {p->position, c->imports->buffer, p->dense - m->staging->base, p->size};
		Range *last = ranges.count ? &ranges.at[ranges.count - 1] : NULL;
		if (last && last->position + last->size == next.position && last->offset + last->size == next.offset)
			last->size += next.size;
		else
			PUSH(ranges, next);
	}
	uint64_t event = import_event(c, m);
	size_t start = frame_begin(c, PULL, 4);
	put_uint(&c->out, ++c->last_id);
	put_uint(&c->out, send);
	put_uint(&c->out, event);
	put_blob(&c->out, ranges.at, ranges.count * sizeof *ranges.at);
	frame_end(c, start);
	CLEAR(ranges);
	return expect_reply(c, c->last_id);
}

void imports_forget(Connection *c, const Marker *m) {
	uint64_t *id = c->imports ? &c->imports->events.at[m->index] : NULL;
	if (!id || !*id) return;
	post(c, UNIMPORT, "uu", (uint64_t)0, *id);
	*id = 0;
}

void imports_close(Connection *c) {
	Imports *im = c->imports;
	if (!im) return;
	PUSH(im->events, im->buffer);
	for (size_t i = 0; i < im->events.count; i++)
		if (im->events.at[i]) post(c, UNIMPORT, "uu", (uint64_t)0, im->events.at[i]);
	inbox_discard(im->trial);
	CLEAR(im->events);
	free(im);
	c->imports = NULL;
}
