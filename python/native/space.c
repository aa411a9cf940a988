// A reservation: space in the arena in which to build a pass.

#include "send.h"

PyObject *space_new(Connection *c, Table *table, PyObject *frame) {
	uint64_t id = uint_field(frame, 1), delivery = uint_field(frame, 3);
	Blob places = blob_field(frame, 2);
	if (PyErr_Occurred()) return NULL;
	table->references++;
	Views *v = views_new(c->reservation_type, c, find_source(c, 0), table, places, true);
	if (!v) return NULL;
	v->hold->delivery = delivery;
	v->hold->unsent = id;
	v->handed = PyList_New(0);
	check_alloc(v->handed);
	return (PyObject *)v;
}

static void space_free(Views *v) {
	if (v->hold) views_close(v, 0);
	views_free(v);
}

static PyObject *abort_space(Views *v, PyObject *const *unused, Py_ssize_t count) {
	views_close(v, 0);
	drop_pending();
	return NONE;
}

// From now on the views are what consumers see.
static void freeze_views(Views *v) {
	for (Py_ssize_t i = 0; i < PyList_Size(v->handed); i++) {
		PyObject *view = PyObject_CallNoArgs(PyList_GetItem(v->handed, i));
		if (view && view != Py_None) make_read_only(view);
		Py_XDECREF(view);
	}
}

// send_space takes to, metadata, ttl, key, timeout, block and traceparent.
static PyObject *send_space(Views *v, PyObject *const *a, Py_ssize_t count) {
	if (!expect_arguments(count, 7)) return NULL;
	Hold *h = v->hold;
	Send *s = send_new(h->connection, v->client ? v->client : Py_None, a[4], a[5], Py_None);
	Message message = {.to = a[0], .metadata = a[1], .ttl = a[2], .key = a[3],
			   .enclosed = Py_None, .table = v->table, .traceparent = a[6]};
	bool posted = s && batch_add(&s->batch, &message, h->connection->worker) && check_open(h->connection);
	if (posted && !h->offered) {
		PyErr_SetString(py.ClosedError, "the reservation has been sent or aborted");
		posted = false;
	}
	if (posted) {
		freeze_views(v);
		send_post_reserved(s, h->unsent);
		h->unsent = 0;
		views_close(v, 0);
	}
	return send_conclude(s, posted);
}

bool add_space_type(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("abort", abort_space, METH_FASTCALL),
		METHOD("__exit__", abort_space, METH_FASTCALL),
		METHOD("_send", send_space, METH_FASTCALL),
		{0},
	};
	static PyType_Slot slots[] = {{Py_tp_dealloc, space_free}, {Py_tp_methods, methods}, {0}};
	static PyType_Spec spec = {"tensorferry._native.Space", sizeof(Views), 0, INTERNAL_BASE, slots};
	return add_type(module, &spec, views_type);
}
