// The part of a send that runs on its caller's thread.

#include "gpu.h"
#include "send.h"

#include <unistd.h>

// A send that does not block copies at most this much on the caller's thread.
#define MAX_INLINE (256 * KIB)

Send *send_new(Connection *c, PyObject *client, PyObject *timeout, PyObject *block, PyObject *stream) {
	int64_t span;
	int blocking = PyObject_IsTrue(block);
	if (blocking < 0 || !read_seconds("the timeout", timeout, &span) || (blocking && !check_may_wait(c))) return NULL;
	Send *s = (Send *)PyType_GenericAlloc(send_type, 0);
	if (!s) return NULL;
	request_init(&s->request, &send_kind, c);
	node_init(&s->copying);
	node_init(&s->unasked);
	s->client = Py_NewRef(client);
	s->timeout = span;
	s->blocking = s->asked = blocking;
	if ((s->stream = read_stream(stream)) && batch_begin(&s->batch, s->stream)) return s;
	Py_DECREF(s);
	return NULL;
}

// Where a send's bytes are, as its frame says it.
typedef struct {
	uint64_t lease, offset, end;
	bool pulled, keep;
} Origin;

static void put_passes(Connection *c, const Batch *b) {
	put_array(&c->out, b->pass_count);
	size_t done = 0;
	for (size_t i = 0; c->brief && i < b->tables.count; i++) {
		TableRange t = b->tables.at[i];
		put_raw(&c->out, b->passes.at + done, t.start - done);
		put_known_table(c, (Blob){b->passes.at + t.start, t.end - t.start}, t.names_size, t.specs_size);
		done = t.end;
	}
	put_raw(&c->out, b->passes.at + done, b->passes.count - done);
}

static void post_send(Send *s, uint64_t id, Origin origin) {
	Connection *c = s->request.connection;
	request_register(&s->request, id);
	Py_INCREF((PyObject *)s);
	s->posted = true;
	s->routes = Py_NewRef(s->batch.routes);
	s->size = s->batch.size;
	s->quiet = !s->blocking && c->brief;
	c->lingering += !s->blocking;

	size_t start = frame_begin(c, SEND, 10);
	put_uint(&c->out, id);
	put_passes(c, &s->batch);
	put_bool(&c->out, !s->timeout);
	put_bool(&c->out, true);
	put_uint(&c->out, origin.lease);
	put_uint(&c->out, origin.offset);
	put_uint(&c->out, origin.end);
	put_bool(&c->out, origin.pulled);
	put_bool(&c->out, origin.keep);
	put_bool(&c->out, s->quiet);
	frame_end(c, start);
	request_watch(&s->request);
	if (s->timeout) request_set_deadline(&s->request, after(s->timeout));
}

static void post_written(Send *s, uint64_t id, Origin origin) {
	post_send(s, id, origin);
	flush(s->request.connection);
	s->committed = true;
	send_release_batch(s);
	send_resolve(s, STAGED, Py_None);
}

void send_post_reserved(Send *s, uint64_t id) {
	post_written(s, id, (Origin){.keep = true});
}

static bool send_in_lease(Send *s, Lease *lease) {
	Connection *c = s->request.connection;
	Pieces *pieces = &s->batch.host;
	Origin origin = {.lease = lease->id, .offset = lease->next, .end = lease->next + s->batch.span};
	lease->next = origin.end;
	for (size_t i = 0; i < pieces->count; i++) pieces->at[i].dense += (uintptr_t)lease->mapping->at + origin.offset;

	if (s->batch.size < WORTH_UNLOCKING) {
		copy_now(pieces, GATHER);
	} else {
		c->leasing = true;
		c->busy++;
		Py_BEGIN_ALLOW_THREADS
		copy_now(pieces, GATHER);
		Py_END_ALLOW_THREADS
		c->busy--;
		c->leasing = false;
	}
	if (!c->failure) post_written(s, ++c->last_id, origin);
	if (c->recalled) {
		leases_give_back(c);
		flush(c);
	}
	if (c->failure) notify_background(c);
	return check_open(c);
}

static void send_by_round_trip(Send *s) {
	Connection *c = s->request.connection;
	bool pulled = s->export && export_is_one_pull(s->export) && !s->batch.host.count;
	s->unreserved = !pulled;
	s->unplaced = true;
	c->unplaced++;
	post_send(s, ++c->last_id, (Origin){.pulled = pulled});
	if (!s->blocking) count_unattended(c, 1);
	if (s->export) {
		link_before(&c->copying, &s->copying);
		send_proceed(s);
	}
	flush(c);
}

// Leases are used in order, and no send may pass one that is being written into a lease.
static void await_lease_writer(Connection *c) {
	while (c->leasing) {
		Py_BEGIN_ALLOW_THREADS
		usleep(20);
		Py_END_ALLOW_THREADS
	}
}

static bool begin(Send *s) {
	Connection *c = s->request.connection;
	Batch *b = &s->batch;
	if (b->gpu != HOST && !(check_open(c) && (s->export = export_begin(c, b, s->blocking)))) return false;

	await_lease_writer(c);
	bool small = !s->export && (s->blocking || b->size <= MAX_INLINE);
	Lease *lease = small ? lease_find(c, b->span) : NULL;
	// A caller that does not block takes its earlier sends' answers now, and with them new leases.
	if (!s->blocking || !lease) {
		pump_once(c);
		lease = small ? lease_find(c, b->span) : NULL;
	}
	if (!check_open(c)) return false;
	if (lease) return send_in_lease(s, lease);
	send_by_round_trip(s);
	return true;
}

static bool needs_its_caller(void *send) {
	Send *s = send;
	return s->reports[ACCEPTED] || s->job;
}

static bool await_acceptance(Send *s) {
	Connection *c = s->request.connection;
	while (!s->reports[ACCEPTED] || s->job) {
		if (await_until(c, needs_its_caller, s, NEVER) < 0) return false;
		Job *job = s->job;
		if (!job) continue;
		job_promise_help(job);
		bool soon;
		Py_BEGIN_ALLOW_THREADS
		soon = job_help_until_nearly_done(job);
		Py_END_ALLOW_THREADS
		if (soon && c->brief) post(c, SOON, "u", s->request.id);
		c->pumps++;
		pump(c);
		if (PyErr_CheckSignals()) return false;
	}
	return true;
}

PyObject *send_conclude(Send *s, bool posted) {
	if (posted && s->blocking && !await_acceptance(s)) {
		PyObject *type, *error, *traceback;
		PyErr_Fetch(&type, &error, &traceback);
		send_give_up(s, new_failure("cancelled", "the call was interrupted"));
		flush(s->request.connection);
		PyErr_Restore(type, error, traceback);
	} else if (posted && s->blocking && s->reports[ACCEPTED] != Py_None) {
		send_raise(s, ACCEPTED);
	}
	if (PyErr_Occurred()) {
		drop_later((PyObject *)s);
		s = NULL;
	}
	drop_pending();
	return (PyObject *)s;
}

// connection_send takes client, timeout, block and stream, and then to, tensors, metadata, ttl,
// key and an enclosed frame. A traceparent may follow.
PyObject *connection_send(Connection *c, PyObject *const *a, Py_ssize_t count) {
	if (count != 11 && !expect_arguments(count, 10)) return NULL;
	Message message = {a[4], a[5], a[6], a[7], a[8], a[9], NULL, count == 11 ? a[10] : Py_None};
	Send *s = send_new(c, a[0], a[1], a[2], a[3]);
	return send_conclude(s, s && batch_add(&s->batch, &message, c->worker) && begin(s));
}

// connection_send_batch takes client, timeout, block and stream, and then the messages.
PyObject *connection_send_batch(Connection *c, PyObject *const *a, Py_ssize_t count) {
	Send *s = expect_arguments(count, 5) ? send_new(c, a[0], a[1], a[2], a[3]) : NULL;
	return send_conclude(s, s && batch_add_all(&s->batch, a[4], c->worker) && begin(s));
}
