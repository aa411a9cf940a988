// The steps of a send, as Python waits for them.

#include "send.h"

PyTypeObject *send_type;

static Node unasked = {&unasked, &unasked};

static void mark_asked(Send *s) {
	s->asked = true;
	unlink_node(&s->unasked);
}

void send_resolve(Send *s, int step, PyObject *report) {
	if (s->reports[step]) return;
	s->reports[step] = Py_NewRef(report);
	if (report != Py_None && !s->asked && !linked(&s->unasked)) link_before(&unasked, &s->unasked);
	Connection *c = s->request.connection;
	size_t kept = 0;
	for (size_t i = 0; i < s->watchers.count; i++) {
		Watcher w = s->watchers.at[i];
		if (w.step != step) {
			s->watchers.at[kept++] = w;
			continue;
		}
		if (!w.only_on_failure) count_unattended(c, -1);
		if (w.only_on_failure && report == Py_None)
			drop_later(w.callback);
		else
			call_soon(c, w.callback);
	}
	s->watchers.count = kept;
	if (step == DONE && s->follower) {
		inbox_put(s->follower, Py_BuildValue("(i)", PROGRESS));
		drop_later((PyObject *)s->follower);
		s->follower = NULL;
	}
}

static PyObject *error_of(Send *s, int step) {
	PyObject *report = s->reports[step];
	return report && report != Py_None ? PyObject_CallObject(py.from_report, report) : NONE;
}

PyObject *send_raise(Send *s, int step) {
	PyObject *error = error_of(s, step);
	if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	return NULL;
}

// log_failure runs Python.
static void log_failure(Send *s) {
	mark_asked(s);
	PyObject *type, *pending, *traceback;
	PyErr_Fetch(&type, &pending, &traceback);
	bool accepted = s->reports[ACCEPTED] == Py_None;
	PyObject *error = error_of(s, accepted ? DONE : ACCEPTED);
	PyObject *result = error ? PyObject_CallFunction(py.report_unasked, "Oi", error, accepted) : NULL;
	if (!result) PyErr_WriteUnraisable(py.report_unasked);
	Py_XDECREF(result);
	Py_XDECREF(error);
	PyErr_Restore(type, pending, traceback);
}

PyObject *report_unasked_failures(PyObject *module, PyObject *unused) {
	while (linked(&unasked)) {
		PyObject *s = Py_NewRef((PyObject *)OWNER(unasked.next, Send, unasked));
		log_failure((Send *)s);
		Py_DECREF(s);
	}
	return NONE;
}

void forget_unasked_failures(void) {
	while (linked(&unasked)) mark_asked(OWNER(unasked.next, Send, unasked));
}

static void send_free(Send *s) {
	if (linked(&s->unasked)) log_failure(s);
	send_release_batch(s);
	CLEAR(s->watchers);
	PyObject *objects[] = {s->client, s->stream, s->routes, s->failures, s->reports[0], s->reports[1], s->reports[2]};
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) drop_later(objects[i]);
	request_free(&s->request);
}

static int read_step(PyObject *value) {
	long step = PyLong_AsLong(value);
	if (step >= 0 && step < STEPS) return step;
	PyErr_Format(PyExc_ValueError, "there is no step %R", value);
	return -1;
}

// expect tells the worker that a step is waited for, if it needs to know.
static void expect(Send *s, int step) {
	if (step != ACCEPTED || !s->quiet || s->reports[ACCEPTED]) return;
	s->quiet = false;
	post(s->request.connection, HURRY, "u", s->request.id);
	flush(s->request.connection);
}

static bool has_ended(void *report) {
	return *(PyObject **)report;
}

// wait_for takes a step and a timeout, and reports whether that step has ended.
static PyObject *wait_for(Send *s, PyObject *const *a, Py_ssize_t count) {
	int64_t span;
	int step = expect_arguments(count, 2) ? read_step(a[0]) : -1;
	if (step < 0 || !read_seconds("the timeout", a[1], &span)) return NULL;
	expect(s, step);
	int ended = await_until(s->request.connection, has_ended, &s->reports[step], after(span));
	return ended < 0 ? NULL : PyBool_FromLong(ended);
}

static PyObject *error(Send *s, PyObject *which) {
	int step = read_step(which);
	if (step >= 0 && s->reports[step] && s->reports[step] != Py_None) mark_asked(s);
	return step < 0 ? NULL : error_of(s, step);
}

// watch takes a step, a callback, and whether only a failure matters. It reports whether
// the step has yet to end; otherwise the callback is not kept.
static PyObject *watch(Send *s, PyObject *const *a, Py_ssize_t count) {
	int step = expect_arguments(count, 3) ? read_step(a[0]) : -1;
	if (step < 0) return NULL;
	if (a[2] == Py_True) mark_asked(s);
	if (s->reports[step]) return Py_NewRef(Py_False);
	PUSH(s->watchers, (Watcher){step, a[2] == Py_True, Py_NewRef(a[1])});
	if (a[2] == Py_True) return Py_NewRef(Py_True);
	count_unattended(s->request.connection, 1);
	expect(s, step);
	return Py_NewRef(Py_True);
}

static PyObject *follow(Send *s, PyObject *inbox) {
	if (!Py_IS_TYPE(inbox, inbox_type) || s->follower) return PyErr_Format(PyExc_TypeError, "a send has one inbox");
	mark_asked(s);
	if (s->reports[DONE])
		inbox_put((Inbox *)inbox, Py_BuildValue("(i)", PROGRESS));
	else
		s->follower = (Inbox *)Py_NewRef(inbox);
	return NONE;
}

static PyObject *cancel(Send *s, PyObject *unused) {
	mark_asked(s);
	if (!s->reports[DONE]) post(s->request.connection, CANCEL, "u", s->request.id);
	flush(s->request.connection);
	return NONE;
}

static PyObject *interrupt(Send *s, PyObject *unused) {
	mark_asked(s);
	send_give_up(s, new_failure("cancelled", "the call was interrupted"));
	flush(s->request.connection);
	wake_ready(s->request.connection);
	drop_pending();
	return NONE;
}

static PyObject *copied(Send *s, PyObject *unused) {
	uint64_t done = s->committed ? s->size : s->job ? job_copied(s->job) : s->copied;
	return Py_BuildValue("(KK)", (unsigned long long)done, (unsigned long long)s->size);
}

bool add_send_type(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("wait", wait_for, METH_FASTCALL),
		METHOD("error", error, METH_O),
		METHOD("watch", watch, METH_FASTCALL),
		METHOD("follow", follow, METH_O),
		METHOD("cancel", cancel, METH_NOARGS),
		METHOD("interrupt", interrupt, METH_NOARGS),
		METHOD("copied", copied, METH_NOARGS),
		{0},
	};
	static PyType_Slot slots[] = {{Py_tp_dealloc, send_free}, {Py_tp_methods, methods}, {0}};
	static PyType_Spec spec = {"tensorferry._native.Send", sizeof(Send), 0, INTERNAL_TYPE, slots};
	send_type = add_type(module, &spec, NULL);
	return send_type;
}
