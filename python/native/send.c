// A send once it has been posted. Whoever pumps its connection takes it on.

#include "gpu.h"
#include "send.h"

static bool has_stopped(const Send *s) {
	return s->request.cause || s->reports[ACCEPTED];
}

static void end_unplaced(Send *s) {
	s->request.connection->unplaced -= s->unplaced;
	s->unplaced = false;
}

void send_release_batch(Send *s) {
	batch_end(&s->batch);
	export_free(s->export);
	s->export = NULL;
	CLEAR(s->runs);
	for (size_t i = 0; i < s->mappings.count; i++) mapping_release(s->mappings.at[i]);
	CLEAR(s->mappings);
}

static void wake_connection(void *c) {
	schedule(c, 0);
}

static bool locate(Send *s, Blob places) {
	const Batch *b = &s->batch;
	Placer p;
	if (!placer_begin(&p, places, b->sizes.count)) return false;
	Source *own = find_source(s->request.connection, 0);
	uint64_t position = 0;
	uintptr_t end = 0;
	for (size_t i = 0; i < b->sizes.count; i++) {
		uint64_t size = b->sizes.at[i].size;
		placer_next(&p, size, b->sizes.at[i].joined);
		if (!size) continue;
		Mapping *m = source_locate(own, p.segment, true, p.offset, size);
		if (!m) return false;
		if (!s->mappings.count || s->mappings.at[s->mappings.count - 1] != m) PUSH(s->mappings, mapping_retain(m));
		uintptr_t at = (uintptr_t)m->at + p.offset;
		if (at != end) PUSH(s->runs, (Run){position, at});
		end = at + size;
		position += size;
	}
	return true;
}

static bool write_reserved(Send *s, Blob places) {
	Connection *c = s->request.connection;
	end_unplaced(s);
	if (!s->unreserved || has_stopped(s)) return true;
	if (!locate(s, places)) return false;
	s->unreserved = false;
	Pieces placed = {0};
	place_pieces(&placed, &s->batch.host, &s->runs);
	if (laid_size(&placed) < WORTH_UNLOCKING)
		copy_now(&placed, GATHER);
	else
		s->job = job_start(&placed, GATHER, s->blocking && is_awaited(c, s), wake_connection, c);
	if (!linked(&s->copying)) link_before(&c->copying, &s->copying);
	return true;
}

// is_writing reports whether this process may still write the send's space.
static bool is_writing(Send *s) {
	if (s->job && has_stopped(s)) job_stop(s->job);
	if (s->job && job_has_ended(s->job)) {
		s->copied = job_copied(s->job);
		job_free(s->job);
		s->job = NULL;
	}
	bool exporting = s->export && has_stopped(s) && !export_stop(s->export);
	return s->job || exporting;
}

static void release_if_over(Send *s) {
	if (!s->posted || !s->reports[STAGED] || !s->reports[DONE]) return;
	s->posted = false;
	drop_later((PyObject *)s);
}

void send_proceed(Send *s) {
	Connection *c = s->request.connection;
	if (s->reports[STAGED]) return;
	bool exported = true;
	if (s->export && !has_stopped(s)) {
		PyObject *failure = NULL;
		exported = export_advance(s->export, s->request.id, s->runs.count ? &s->runs : NULL, &failure);
		if (failure) return send_give_up(s, failure);
	}
	if (is_writing(s)) return;
	if (has_stopped(s)) {
		if (!s->aborted) post(c, ABORT, "u", s->request.id);
		s->aborted = true;
		if (!s->reports[ACCEPTED]) return;
	} else if (exported && !s->unreserved) {
		post(c, COMMIT, "u", s->request.id);
		flush(c);
		s->committed = true;
	} else {
		return;
	}
	end_unplaced(s);
	unlink_node(&s->copying);
	if (!s->blocking) count_unattended(c, -1);
	if (c->failure) notify_background(c);
	send_release_batch(s);
	send_resolve(s, STAGED, s->committed ? Py_None : s->reports[ACCEPTED]);
	release_if_over(s);
}

// conclude takes over the reference to report.
static void conclude(Send *s, PyObject *report, bool final) {
	check_alloc(report);
	s->request.deadline = s->request.slow_at = NEVER;
	drop_later(s->client);
	s->client = NULL;
	if (final) request_forget(&s->request);
	if (!s->reports[ACCEPTED]) {
		s->request.connection->lingering -= !s->blocking;
		send_resolve(s, ACCEPTED, report);
		send_proceed(s);
	}
	if (final) send_resolve(s, DONE, report);
	release_if_over(s);
	Py_DECREF(report);
}

// new_report says that whole, unless it is NULL, is the failure of the routes that are not listed.
static PyObject *new_report(Send *s, PyObject *whole, bool unknown) {
	return Py_BuildValue("(OOOOO)", s->routes, whole ? whole : Py_None, unknown ? Py_True : Py_False,
			     s->failures ? s->failures : Py_None, s->request.cause ? s->request.cause : Py_None);
}

static bool check_failures(PyObject *failures) {
	for (Py_ssize_t i = 0; failures && i < Py_SIZE(failures); i++) {
		PyObject *one = typed_field(failures, i, &PyTuple_Type);
		uint_field(one, 0);
		if (!failure_field(one, 2)) return malformed("a failure lacks its error");
	}
	return !PyErr_Occurred();
}

static bool answer(Request *r, PyObject *frame, uint64_t kind) {
	Send *s = (Send *)r;
	if (kind == RESERVED) {
		Blob places = blob_field(frame, 2);
		return !PyErr_Occurred() && write_reserved(s, places);
	}
	if (kind != PROGRESS) return true;
	bool final = uint_field(frame, 2) == DONE;
	PyObject *whole = failure_field(frame, 3), *failures = typed_field(frame, 4, &PyTuple_Type);
	if (!check_failures(failures)) return false;
	drop_later(s->failures);
	s->failures = failures && Py_SIZE(failures) ? Py_NewRef(failures) : NULL;
	conclude(s, whole || s->failures ? new_report(s, whole, false) : NONE, final);
	return true;
}

static void fail(Request *r, PyObject *failure) {
	Send *s = (Send *)r;
	conclude(s, new_report(s, failure, s->committed), true);
}

void send_give_up(Send *s, PyObject *cause) {
	if (has_stopped(s)) {
		Py_DECREF(cause);
	} else {
		s->request.cause = cause;
		if (s->committed) post(s->request.connection, CANCEL, "ub", s->request.id, true);
		request_set_deadline(&s->request, after(GRACE));
	}
	send_proceed(s);
}

static void expire(Request *r) {
	Send *s = (Send *)r;
	if (!r->cause) {
		send_give_up(s, timed_out(s->timeout));
	} else if (!s->committed && !s->aborted) { // so the worker has not been asked yet
		request_set_deadline(r, after(GRACE));
	} else {
		PyObject *failure = unanswered(r->connection);
		conclude(s, new_report(s, failure, s->committed), !s->committed);
		Py_DECREF(failure);
	}
}

const RequestKind send_kind = {answer, fail, expire};

// The job and the export belong to threads and a context that the child does not have.
void send_after_fork(Send *s) {
	s->job = NULL;
	s->export = NULL;
}
