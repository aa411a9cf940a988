// Routing the worker's frames.

#include "connection.h"

Source *find_source(Connection *c, uint64_t id) {
	for (size_t i = 0; i < c->sources.count; i++)
		if (c->sources.at[i]->id == id) return c->sources.at[i];
	malformed("it names a worker that was never announced");
	return NULL;
}

static bool take_welcome(Connection *c, PyObject *frame, int file) {
	c->brief = bool_field(frame, 5);
	if (file < 0) return true;
	if (c->rings.memory) return malformed("rings came twice");
	if (rings_open(&c->rings, file)) return true;
	PyErr_Format(py.Error, "its rings cannot be mapped: %s", strerror(errno));
	return false;
}

static bool add_segment(Connection *c, PyObject *frame, int file) {
	uint64_t id = uint_field(frame, 2), size = uint_field(frame, 3);
	bool writable = bool_field(frame, 4);
	Source *source = find_source(c, uint_field(frame, 1));
	Mapping *mapping = PyErr_Occurred() ? NULL : mapping_open(file, size, writable);
	if (mapping) PUSH(source->segments, (struct Segment){id, mapping});
	return mapping;
}

static bool retire_segment(Connection *c, PyObject *frame) {
	Source *source = find_source(c, uint_field(frame, 1));
	if (source) source_retire(source, uint_field(frame, 2));
	return source;
}

static bool add_source(Connection *c, PyObject *frame, int *pipe) {
	PyObject *name = typed_field(frame, 2, &PyUnicode_Type);
	if (!name || *pipe < 0) return malformed("a source lacks its name or its pipe");
	PUSH(c->sources, source_new(uint_field(frame, 1), name, uint_field(frame, 3), *pipe));
	*pipe = -1;
	return true;
}

static bool remove_source(Connection *c, uint64_t id) {
	for (size_t i = c->sources.count; id && i--;) {
		if (c->sources.at[i]->id != id) continue;
		source_forget(c->sources.at[i]);
		source_release(c->sources.at[i]);
		c->sources.at[i] = c->sources.at[--c->sources.count];
	}
	return true;
}

static bool add_lease(Connection *c, PyObject *frame) {
	uint64_t id = uint_field(frame, 1), segment = uint_field(frame, 2);
	uint64_t offset = uint_field(frame, 3), size = uint_field(frame, 4);
	if (c->failure) {
		c->last_lease = id; // it goes back with those before it, which a thread may still be writing
		leases_give_back(c);
		return true;
	}
	Mapping *mapping = PyErr_Occurred() ? NULL : source_locate(find_source(c, 0), segment, true, offset, size);
	if (mapping) lease_add(c, id, mapping, offset, size);
	return mapping;
}

// take_hold replaces the delivery at an index of a tuple by its Pass, or by None if it is
// empty. That must happen now: a later frame may retire what it refers to.
static bool take_hold(Connection *c, PyObject *tuple, Py_ssize_t index, bool wanted, bool releases) {
	PyObject *delivery = typed_field(tuple, index, &PyTuple_Type);
	if (!delivery) return malformed("a delivery is missing");
	uint64_t id = uint_field(delivery, 0);
	if (!wanted && id) {
		Blob names = blob_field(delivery, 1), specs = blob_field(delivery, 2);
		if (releases) post(c, RELEASE, "u", id);
		table_release(PyErr_Occurred() ? NULL : receive_table(c, names, specs)); // a later one may name its slot
	}
	if (!wanted) return !PyErr_Occurred();
	PyObject *pass = id ? delivery_new(c, delivery) : NONE;
	return pass && !PyTuple_SetItem(tuple, index, pass);
}

static bool take_holds(Connection *c, PyObject *frame, uint64_t kind, bool wanted) {
	static const int fields[] = {[DELIVER] = 2, [OUTPUT] = 7, [WORK] = 6, [JOB_NEWS] = 4, [ASSIGN] = 4};
	int field = kind < sizeof fields / sizeof *fields ? fields[kind] : 0;
	PyObject *list = field ? typed_field(frame, field, &PyTuple_Type) : NULL;
	bool taken = true;
	for (Py_ssize_t i = 0; taken && list && i < Py_SIZE(list); i++)
		taken = kind == DELIVER ? take_hold(c, list, i, wanted, false)
					: take_hold(c, typed_field(list, i, &PyTuple_Type), 0, wanted, true);
	return taken && !PyErr_Occurred();
}

static bool route(Connection *c, PyObject *frame, uint64_t kind, uint64_t id) {
	Request *request = request_find(c, id);
	if (!request && kind == DELIVER) post(c, CANCEL, "ubb", id, false, true); // which releases its passes
	return take_holds(c, frame, kind, request) && (!request || request->kind->answer(request, frame, kind));
}

static bool handle_bye(Connection *c, PyObject *frame) {
	PyObject *failure = failure_field(frame, 1);
	if (route(c, frame, BYE, 0))
		PyErr_Format(py.Error, "%V", failure ? PyTuple_GetItem(failure, 1) : NULL, "it has stopped");
	return false;
}

static bool handle(Connection *c, PyObject *frame, uint64_t kind, int *file) {
	switch (kind) {
	case WELCOME: return take_welcome(c, frame, *file) && route(c, frame, kind, 0);
	case EVENTS: return route(c, frame, kind, 0);
	case BYE: return handle_bye(c, frame);
	case SEGMENT: return c->failure || add_segment(c, frame, *file);
	case RETIRE: return c->failure || retire_segment(c, frame);
	case SOURCE: return c->failure || add_source(c, frame, file);
	case SOURCE_GONE: return remove_source(c, uint_field(frame, 1));
	case LEND: return add_lease(c, frame);
	case SOON: c->lateness = 0; return true; // so that whoever waits polls
	case RECALL: leases_give_back(c); return true;
	}
	// Every other frame that a client knows is an answer, whose first field is the request's id.
	PyObject *id = Py_SIZE(frame) > 1 ? PyTuple_GetItem(frame, 1) : Py_None;
	return !PyLong_CheckExact(id) || !uint_field(frame, 1) || route(c, frame, kind, uint_field(frame, 1));
}

bool dispatch(Connection *c, PyObject *frame, int *file) {
	uint64_t kind = uint_field(frame, 0);
	return !PyErr_Occurred() && handle(c, frame, kind, file) && !PyErr_Occurred();
}
