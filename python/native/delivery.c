// A received pass, and its verdict.
//
// A pass that never reached its caller, or one of many that the caller never touched,
// goes back as never delivered. One that an exception drops goes back as redelivered.
// One that is dropped as the program ends is left to its exit status. Any other is finished.

#include "connection.h"

static PyTypeObject *delivery_type;

PyObject *delivery_new(Connection *c, PyObject *delivery) {
	uint64_t id = uint_field(delivery, 0), shipment = uint_field(delivery, 7);
	Blob names = blob_field(delivery, 1), specs = blob_field(delivery, 2), places = blob_field(delivery, 3);
	PyObject *metadata = typed_field(delivery, 4, &PyDict_Type);
	PyObject *traceparent = typed_field(delivery, 10, &PyUnicode_Type);
	bool redelivered = bool_field(delivery, 5);
	Source *source = find_source(c, uint_field(delivery, 6));
	Table *table = PyErr_Occurred() ? NULL : receive_table(c, names, specs);
	Views *v = table ? views_new(c->pass_type, c, source, table, places, false) : NULL;
	if (!v) return NULL;
	v->hold->delivery = id;
	v->hold->shipment = shipment;
	v->metadata = Py_XNewRef(metadata);
	if (traceparent && PyUnicode_GetLength(traceparent)) v->traceparent = Py_NewRef(traceparent);
	v->redelivered = redelivered;
	return (PyObject *)v;
}

// verdict_on_drop returns 0 if the verdict comes later.
static int verdict_on_drop(Views *v) {
	Hold *h = v->hold;
	if (!h->undecided) return 0;
	if (hold_is_untouched(h)) {
		// A list frees its items from the last, and a waiting consumer must get the first.
		h->returning = h->connection->returning = true;
		schedule(h->connection, after(TICK));
		return 0;
	}
	// An interrupt that meets the return of recv drops a pass that its caller never had.
	if (PyErr_Occurred() && !h->touched) return REQUEUE;
	DropCause cause = drop_cause();
	if (cause != BY_EXIT) return cause == BY_EXCEPTION ? ABANDON : FINISH;
	v->client = NULL; // its reference stays, so that the exit closes it
	return 0;
}

static void delivery_free(Views *v) {
	if (v->hold) views_close(v, verdict_on_drop(v));
	views_free(v);
}

static PyObject *decide(Views *v, int verdict, PyObject *reason) {
	hold_decide(v->hold, verdict, reason);
	flush(v->hold->connection);
	return NONE;
}

static PyObject *finish(Views *v, PyObject *unused) {
	return decide(v, FINISH, NULL);
}

static PyObject *requeue(Views *v, PyObject *unused) {
	return decide(v, REQUEUE, NULL);
}

static PyObject *fail(Views *v, PyObject *reason) {
	Py_ssize_t size;
	return read_text("a reason", reason, &size) ? decide(v, FAIL, reason) : NULL;
}

static PyObject *close_with(Views *v, int verdict) {
	views_close(v, verdict);
	drop_pending();
	return NONE;
}

static PyObject *close_pass(Views *v, PyObject *unused) {
	return close_with(v, FINISH);
}

static PyObject *exit_block(Views *v, PyObject *const *arguments, Py_ssize_t count) {
	return expect_arguments(count, 3) ? close_with(v, is_failure(arguments[1]) ? ABANDON : FINISH) : NULL;
}

static PyObject *release(Views *v, PyObject *const *names, Py_ssize_t count) {
	v->hold->touched = true;
	for (Py_ssize_t i = 0; i < count; i++)
		if (table_find(v->table, names[i]) < 0) return NULL;
	for (Py_ssize_t i = 0; i < count; i++) {
		Py_ssize_t position = table_find(v->table, names[i]);
		if (position >= 0) hold_withdraw(v->hold, position);
	}
	if (count)
		hold_settle(v->hold);
	else
		hold_close(v->hold, 0);
	flush(v->hold->connection);
	return PyErr_Occurred() ? NULL : NONE;
}

static PyObject *get_metadata(Views *v, void *unused) {
	v->hold->touched = true;
	if (!v->metadata) v->metadata = PyDict_New();
	return Py_XNewRef(v->metadata);
}

static int set_metadata(Views *v, PyObject *value, void *unused) {
	drop_later(v->metadata);
	v->metadata = Py_XNewRef(value);
	return 0;
}

static PyObject *get_traceparent(Views *v, void *unused) {
	v->hold->touched = true;
	return v->traceparent ? Py_NewRef(v->traceparent) : NONE;
}

static PyObject *get_redelivered(Views *v, void *unused) {
	v->hold->touched = true;
	return PyBool_FromLong(v->redelivered);
}

// A Guard takes a list, which has the pass that a loop's body is working on. The loop's iterator
// owns it, so an exception in that body drops it, even while a variable still has the pass.
typedef struct {
	PyObject_HEAD
	PyObject *current;
} Guard;

static PyObject *guard_new(PyTypeObject *type, PyObject *arguments, PyObject *options) {
	PyObject *current;
	Guard *g = PyArg_ParseTuple(arguments, "O!", &PyList_Type, &current) ? (Guard *)PyType_GenericAlloc(type, 0) : NULL;
	if (g) g->current = Py_NewRef(current);
	return (PyObject *)g;
}

static void guard_free(Guard *g) {
	PyObject *pass = PyList_Size(g->current) ? PyList_GetItem(g->current, 0) : Py_None;
	if (PyObject_TypeCheck(pass, delivery_type) && drop_cause() == BY_EXCEPTION)
		views_close((Views *)pass, ABANDON);
	drop_later(g->current);
	free_object(g);
	drop_pending();
}

bool add_delivery_types(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("finish", finish, METH_NOARGS),
		METHOD("requeue", requeue, METH_NOARGS),
		METHOD("close", close_pass, METH_NOARGS),
		METHOD("release", release, METH_FASTCALL),
		METHOD("__exit__", exit_block, METH_FASTCALL),
		METHOD("_fail", fail, METH_O),
		{0},
	};
	static PyGetSetDef fields[] = {
		{"metadata", (getter)get_metadata, (setter)set_metadata, NULL, NULL},
		{"traceparent", (getter)get_traceparent, NULL, NULL, NULL},
		{"redelivered", (getter)get_redelivered, NULL, NULL, NULL},
		{0},
	};
	static PyType_Slot slots[] = {
		{Py_tp_dealloc, delivery_free}, {Py_tp_methods, methods}, {Py_tp_getset, fields}, {0},
	};
	static PyType_Spec spec = {"tensorferry._native.Delivery", sizeof(Views), 0, INTERNAL_BASE, slots};

	static PyType_Slot guard_slots[] = {{Py_tp_new, guard_new}, {Py_tp_dealloc, guard_free}, {0}};
	static PyType_Spec guard = {"tensorferry._native.Guard", sizeof(Guard), 0, Py_TPFLAGS_DEFAULT, guard_slots};
	return (delivery_type = add_type(module, &spec, views_type)) && add_type(module, &guard, NULL);
}
