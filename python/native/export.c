// The way of a send's GPU tensors to the arena.
//
// A send that fits the staging buffer is packed into it on the caller's stream, and goes on
// from there as a whole. Any other goes through it in pieces, once it has its space: from its
// sources if its caller blocks, and otherwise from a snapshot of them.
//
// The worker cannot see a fault of this process's kernels, so bytes count as staged only
// after this process has found their event done too.

#include "gpu.h"

#include <strings.h>

enum { MAX_WHOLE_SENDS = 1000 }; // each takes an event, and a worker imports 1,024

// How much more than its tensors a snapshot may take to do without the kernels.
#define MAX_SLACK (256 * MIB)
// Sends that wait must not take the model's memory. One above this limit goes alone.
#define MAX_SNAPSHOTS (512 * MIB)

// A Load is packed bytes on their way to the arena: by the worker's pull, or by a job here.
typedef struct {
	Marker *marker; // NULL if there is no load
	Pieces pieces;
	bool on_host;
	Inbox *pull;
	Job *job;
} Load;

struct Export {
	Connection *connection;
	Gpu *gpu;
	bool blocking;
	int64_t began;
	Load loads[2];

	// What is left to pack, and the marker after which it may be read.
	Pieces sources;
	Cursor rest;
	Marker *ready;
};

static bool check_gpu(Connection *c, const Gpu *gpu, PyObject *name) {
	enum { DIGITS = 36 }; // under MIG the prefixes differ
	Py_ssize_t size;
	const char *theirs = PyUnicode_AsUTF8AndSize(c->gpu, &size);
	if (!theirs) return false;
	return !size || (size >= DIGITS && !strcasecmp(theirs + size - DIGITS, gpu->uuid + strlen("GPU-"))) ||
	       refuse("tensor %R is on cuda:%d (%s), but worker %R runs on %U",
		      name, gpu->ordinal, gpu->uuid, c->worker, c->gpu);
}

// pack takes as much of the rest as the marker's part of a staging buffer holds. It needs no GIL.
static tf_result pack(Export *e, Load *load, Marker *m, tf_stream stream) {
	*load = (Load){.marker = m, .on_host = m->staging->on_host};
	lay_out(&load->pieces, &e->rest, m->staging->base + m->offset, m->size);
	return marker_record(m, stream, enqueue(m, stream, &load->pieces, GATHER, load->on_host ? ALLOCATED : ON_DEVICE));
}

// to_copy returns what a snapshot copies of a piece. Without the kernels, that is all the
// memory that a strided piece lies in.
static Piece to_copy(Piece p, bool by_extent) {
	if (!p.pattern || !by_extent) return p;
	int64_t low, high;
	pattern_extent(p.pattern, &low, &high);
	return (Piece){.spread = p.spread + low, .size = high - low};
}

static uint64_t snapshot_size(const Pieces *pieces, bool by_extent) {
	uint64_t size = 0;
	for (size_t i = 0; i < pieces->count; i++) size += aligned(to_copy(pieces->at[i], by_extent).size);
	return size;
}

static bool allocate_snapshot(Marker *m, uint64_t size, tf_stream stream) {
	uint64_t taken = m->gpu->snapshot_bytes;
	if ((taken && taken + size > MAX_SNAPSHOTS) || tf_cu.cuMemAllocAsync(&m->snapshot, size, stream)) m->snapshot = 0;
	if (m->snapshot) m->gpu->snapshot_bytes += m->snapshot_size = size;
	return m->snapshot;
}

// fill_snapshot copies the sources, and makes the copy the source.
static tf_result fill_snapshot(Export *e, tf_stream stream, bool by_extent) {
	Pieces copies = {0};
	uintptr_t at = e->ready->snapshot;
	for (Piece *p = e->sources.at; p < e->sources.at + e->sources.count; p++) {
		Piece copy = to_copy(*p, by_extent);
		copy.dense = at;
		PUSH(copies, copy);
		if (copy.pattern == p->pattern)
			*p = (Piece){.position = p->position, .spread = at, .size = p->size, .starts_tensor = p->starts_tensor};
		else
			p->spread += at - copy.spread;
		at += aligned(copy.size);
	}
	tf_result r = enqueue(e->ready, stream, &copies, GATHER, ON_DEVICE);
	CLEAR(copies);
	return r;
}

// snapshot_on_host is for a GPU with no memory to spare. The heap is then the send's one load.
static tf_result snapshot_on_host(Export *e, tf_stream stream) {
	uint64_t size = laid_size(&e->sources);
	void *heap = malloc(size);
	if (!heap) return (tf_result){TF_OUT_OF_MEMORY, "malloc", 0};
	Load *load = &e->loads[0];
	*load = (Load){.marker = e->ready, .on_host = true};
	e->ready = NULL;
	PUSH(load->marker->heap, heap);
	lay_out(&load->pieces, &e->rest, (uintptr_t)heap, size);

	Pieces relayed = {0};
	for (size_t i = 0; i < load->pieces.count; i++) {
		PUSH(relayed, load->pieces.at[i]);
		relayed.at[i].position = relayed.at[i].dense;
	}
	tf_result r = relay(load->marker, stream, &relayed, GATHER);
	CLEAR(relayed);
	return r;
}

static tf_result snapshot(Export *e, tf_stream stream) {
	uint64_t size = snapshot_size(&e->sources, false), extent = snapshot_size(&e->sources, true);
	if (!e->gpu->warm && extent <= size + MAX_SLACK && allocate_snapshot(e->ready, extent, stream))
		return fill_snapshot(e, stream, true);
	return allocate_snapshot(e->ready, size, stream) ? fill_snapshot(e, stream, false) : snapshot_on_host(e, stream);
}

// borrow returns a marker with a part of a staging buffer, or NULL if that has no room.
static Marker *borrow(Staging *s, uint64_t from, uint64_t to, uint64_t size, tf_result *failure) {
	Marker *m = marker_take(s->gpu, !s->on_host, failure);
	if (!m || marker_borrow(m, s, from, to, size)) return m;
	marker_recycle(m);
	return NULL;
}

static bool queue(Export *e, tf_stream stream, PyObject *owners) {
	Connection *c = e->connection;
	PyObject *failure = NULL;
	Staging *s = imports_staging(c, e->gpu, &failure);
	if (failure) {
		raise_failure(failure, NULL);
		Py_DECREF(failure);
		return false;
	}
	tf_result r = {0};
	Marker *m = NULL;
	if (s && e->gpu->warm && s->lent_count < MAX_WHOLE_SENDS) m = borrow(s, 0, WHOLE_SIZE, laid_size(&e->sources), &r);
	if (!m && !r.code) m = e->ready = marker_take(e->gpu, false, &r);
	if (!m) return check_driver(r);
	m->keep = Py_NewRef(owners);

	Py_BEGIN_ALLOW_THREADS
	unsigned entered = gpu_enter(e->gpu);
	if (m->staging)
		r = pack(e, &e->loads[0], m, stream);
	else
		r = marker_record(m, stream, e->blocking ? r : snapshot(e, stream));
	gpu_leave(entered);
	Py_END_ALLOW_THREADS

	note_looping(c, m);
	if (!m->staging && e->loads[0].marker)
		note(c, "its GPU had no memory for a copy of a send, or 512 MiB of such copies, "
			"so that took a slower way, through host memory");
	return check_driver(r);
}

Export *export_begin(Connection *c, Batch *b, bool blocking) {
	tf_stream stream;
	Gpu *gpu = gpu_get(b->gpu);
	if (!gpu || !check_gpu(c, gpu, b->first_on_gpu)) return NULL;
	if (!gpu_stream(gpu, b->inspection.stream, &stream) || !check_open(c)) return NULL;
	Export *e = zeroed(sizeof *e);
	*e = (Export){.connection = c, .gpu = gpu, .blocking = blocking, .began = now(), .sources = b->device};
	b->device = (Pieces){0};
	e->rest = cursor_over(&e->sources);
	c->busy++;
	bool queued = queue(e, stream, b->inspection.gpu_owners);
	drop_later(b->inspection.gpu_owners); // its marker has them now
	b->inspection.gpu_owners = NULL;
	if (queued) return e;
	export_free(e);
	return NULL;
}

bool export_is_one_pull(const Export *e) {
	return !e->ready && !e->loads[0].on_host;
}

bool export_keeps_sources(const Export *e) {
	const Marker *first = e->ready ? e->ready : e->loads[0].marker;
	return !e->blocking && first && !first->fired;
}

// poll_later returns when to look again at something that began then. A thread that
// waits anyway looks more often than one that must take the GIL for it.
static int64_t poll_later(const Export *e, int64_t began) {
	int64_t time = now(), least = e->blocking ? 5 * MICROSECOND : 100 * MICROSECOND;
	return time + MIN(MAX((time - began) / 8, least), MILLISECOND);
}

static void fail_with(tf_result r, PyObject **failure) {
	if (!r.code || *failure) return;
	PyObject *why = explain(r);
	*failure = new_failure("device", "%U", why);
	Py_DECREF(why);
}

// has_fired looks at a marker when that is due. While the worker watches it, that is only for faults.
static bool has_fired(Export *e, Marker *m, bool watched_by_worker, PyObject **failure) {
	if (!m->fired && now() >= m->next_poll) {
		fail_with(marker_poll(m), failure);
		m->next_poll = watched_by_worker ? after(10 * MILLISECOND) : poll_later(e, m->recorded_at);
	}
	if (!m->fired) schedule(e->connection, m->next_poll);
	// Once the sources have been copied, their memory can serve the model again.
	if (m->fired && (m != e->ready || m->snapshot)) {
		drop_later(m->keep);
		m->keep = NULL;
	}
	return m->fired && !*failure;
}

static void end_load(Export *e, Load *load) {
	if (load->job) job_free(load->job);
	inbox_discard(load->pull);
	marker_leave(load->marker, e->connection);
	CLEAR(load->pieces);
	*load = (Load){0};
}

static void wake_connection(void *c) {
	schedule(c, 0);
}

static Job *copy_to_arena(Export *e, Pieces *packed, const Runs *runs) {
	for (Piece *p = packed->at; p < packed->at + packed->count; p++)
		*p = (Piece){.position = p->position, .spread = p->dense, .size = p->size};
	Pieces placed = {0};
	place_pieces(&placed, packed, runs);
	return job_start(&placed, GATHER, false, wake_connection, e->connection);
}

static void advance_load(Export *e, Load *load, uint64_t send, const Runs *runs, PyObject **failure) {
	Marker *m = load->marker;
	if (load->on_host) {
		if (has_fired(e, m, false, failure) && runs && !load->job) load->job = copy_to_arena(e, &load->pieces, runs);
		if (load->job && job_has_ended(load->job)) end_load(e, load);
		return;
	}
	if (!load->pull) {
		load->pull = imports_pull(e->connection, send, m, &load->pieces);
		m->next_poll = after(10 * MILLISECOND);
	}
	bool answered = load->pull->items.count;
	if (answered) m->next_poll = 0;
	bool fired = has_fired(e, m, !answered, failure);
	if (inbox_failure(load->pull)) imports_forget(e->connection, m);
	if (!*failure) *failure = Py_XNewRef(inbox_failure(load->pull));
	if (answered && fired && !*failure) end_load(e, load);
}

// pack_piece reports whether a part of the buffer was free for the next piece.
static bool pack_piece(Export *e, Load *load, PyObject **failure) {
	Staging *s = imports_staging(e->connection, e->gpu, failure);
	tf_result r = {0};
	Marker *m = s && e->gpu->warm ? borrow(s, WHOLE_SIZE, STAGING_SIZE, PIECE_SIZE, &r) : NULL;
	if (m) {
		m->keep = Py_XNewRef(e->ready->keep);
		unsigned entered = gpu_enter(e->gpu);
		r = pack(e, load, m, e->gpu->own);
		gpu_leave(entered);
		note_looping(e->connection, m);
	}
	fail_with(r, failure);
	return m && !*failure;
}

bool export_advance(Export *e, uint64_t send, const Runs *runs, PyObject **failure) {
	for (Load *load = e->loads; load < e->loads + 2; load++)
		if (load->marker && !*failure) advance_load(e, load, send, runs, failure);

	// A send takes a part of the buffer only when nothing can keep it from giving that back.
	bool may_pack = e->rest.next < e->rest.end && has_fired(e, e->ready, false, failure) && runs;
	for (Load *load = e->loads; may_pack && load < e->loads + 2 && e->rest.next < e->rest.end; load++) {
		if (load->marker) continue;
		if ((may_pack = pack_piece(e, load, failure)))
			advance_load(e, load, send, runs, failure);
		else
			schedule(e->connection, poll_later(e, e->began));
		may_pack = may_pack && !*failure;
	}
	// A load that ended at once has rung no bell.
	bool idle = !e->loads[0].marker && !e->loads[1].marker;
	if (may_pack && idle && e->rest.next < e->rest.end) schedule(e->connection, 0);
	return idle && e->rest.next == e->rest.end;
}

bool export_stop(Export *e) {
	bool stopped = true;
	for (Load *load = e->loads; load < e->loads + 2; load++) {
		if (load->job) job_stop(load->job);
		// The worker may still read the buffer, but for a send that is never committed.
		if (load->job && !job_has_ended(load->job))
			stopped = false;
		else
			end_load(e, load);
	}
	return stopped;
}

void export_free(Export *e) {
	if (!e) return;
	Connection *c = e->connection;
	export_stop(e);
	marker_leave(e->ready, c);
	CLEAR(e->sources);
	free(e);
	c->busy--;
	if (c->failure) notify_background(c);
}
