// What a received pass and a reservation have in common: tensors in the arena, as
// NumPy arrays that keep their bytes alive.

#include "connection.h"
#include "tensor.h"

PyTypeObject *views_type;

// Below this, a copy costs less than a mapping.
#define WORTH_MAPPING (64 * KIB)

Views *views_new(PyObject *type, Connection *c, Source *source, Table *table, Blob places, bool writable) {
	Views *v = (Views *)PyType_GenericAlloc((PyTypeObject *)type, 0);
	if (!v) {
		table_release(table);
		return NULL;
	}
	v->table = table;
	v->hold = hold_new(c, source, table, places, writable);
	if (v->hold) return v;
	drop_later((PyObject *)v);
	return NULL;
}

void views_close(Views *v, int verdict) {
	hold_close(v->hold, verdict);
	flush(v->hold->connection);
	drop_later(v->client);
	v->client = NULL;
}

void views_free(Views *v) {
	if (v->hold) hold_disown(v->hold);
	table_release(v->table);
	drop_later(v->metadata);
	drop_later(v->traceparent);
	drop_later(v->handed);
	free_object(v);
	drop_pending();
}

Anchor *views_anchor(Views *v, size_t position) {
	const Place *place = &v->hold->places[position];
	PyObject *name = PyTuple_GetItem(v->table->names, position);
	if (!place->offered)
		PyErr_Format(py.ClosedError, "tensor %R has been released; take a view before leaving the with block", name);
	else if (place->mapping && place->mapping->writable && place->mapping->forks != forks)
		PyErr_Format(py.ClosedError, "tensor %R belongs to the process that forked", name);
	else
		return anchor_new(v->hold, position);
	return NULL;
}

static Py_ssize_t find(Views *v, PyObject *name) {
	v->hold->touched = true;
	return table_find(v->table, name);
}

// wrap takes over the anchor.
static PyObject *wrap(Views *v, Anchor *anchor, const Spec *spec) {
	static _Alignas(ALIGN) char nothing[1];
	size_t position = anchor->position;
	char *at = anchor->private ? anchor->private : v->hold->places[position].at;
	PyObject *view = new_array(spec->dtype, spec->rank, spec->shape, at ? at : nothing, v->handed || anchor->private,
				   (PyObject *)anchor);
	if (!view) {
		prefix_error("tensor %R", PyTuple_GetItem(v->table->names, position));
	} else if (v->handed && !anchor->private) {
		PyObject *reference = PyWeakref_NewRef(view, NULL);
		if (!reference || PyList_Append(v->handed, reference)) Py_CLEAR(view);
		Py_XDECREF(reference);
	}
	return view;
}

static PyObject *view_at(Views *v, Py_ssize_t position) {
	Anchor *anchor = position < 0 ? NULL : views_anchor(v, position);
	return anchor ? wrap(v, anchor, &v->table->specs[position]) : NULL;
}

static PyObject *get_item(Views *v, PyObject *name) {
	return view_at(v, find(v, name));
}

static PyObject *copy_bytes(Views *v, Anchor *anchor, const Spec *bytes) {
	PyObject *copy = new_array(bytes->dtype, 1, bytes->shape, NULL, true, NULL);
	if (copy && bytes->size) {
		Pieces all = {0};
		uintptr_t at = (uintptr_t)v->hold->places[anchor->position].at;
		PUSH(all, (Piece){.spread = (uintptr_t)array_data(copy), .size = bytes->size, .dense = at});
		if (!copy_interruptibly(&all, SCATTER)) Py_CLEAR(copy);
	}
	Py_DECREF(anchor);
	return copy;
}

PyObject *views_bytes(Views *v, PyObject *name, bool private) {
	Py_ssize_t position = find(v, name);
	Anchor *anchor = position < 0 ? NULL : views_anchor(v, position);
	if (!anchor) return NULL;
	int64_t size = v->table->specs[position].size;
	Spec bytes = {dtype_by_code(U8), 1, &size, size};
	if (private && bytes.size >= WORTH_MAPPING) {
		const Place *place = &v->hold->places[position];
		anchor->private = map_privately(place->mapping, place->at, size);
		anchor->private_size = size;
		if (!anchor->private)
			note(v->hold->connection, "its torch views are copies: the kernel is older than 5.13, or out of mappings");
	}
	return private && !anchor->private ? copy_bytes(v, anchor, &bytes) : wrap(v, anchor, &bytes);
}

static PyObject *raw(Views *v, PyObject *arguments, PyObject *options) {
	PyObject *name;
	if (!PyArg_ParseTupleAndKeywords(arguments, options, "O:raw", (char *[]){"name", NULL}, &name)) return NULL;
	return views_bytes(v, name, false);
}

static PyObject *private_bytes(Views *v, PyObject *name) {
	return views_bytes(v, name, true);
}

static PyObject *all_views(Views *v, PyObject *unused) {
	v->hold->touched = true;
	PyObject *all = PyDict_Copy(v->table->positions); // it has the keys already
	for (size_t i = 0; all && i < v->table->count; i++) {
		PyObject *view = view_at(v, i);
		if (!view || PyDict_SetItem(all, PyTuple_GetItem(v->table->names, i), view)) Py_CLEAR(all);
		Py_XDECREF(view);
	}
	return all;
}

static PyObject *spec_of(Views *v, PyObject *name) {
	Py_ssize_t position = find(v, name);
	if (position < 0) return NULL;
	const Spec *spec = &v->table->specs[position];
	PyObject *shape = shape_tuple(spec->shape, spec->rank);
	return Py_BuildValue("(ONK)", spec->dtype->name, shape, (unsigned long long)spec->size);
}

static PyObject *totals(Views *v, PyObject *unused) {
	return Py_BuildValue("(nKO)", (Py_ssize_t)v->table->count, (unsigned long long)v->table->size,
			     v->metadata ? v->metadata : Py_None);
}

static Py_ssize_t length(Views *v) {
	v->hold->touched = true;
	return v->table->count;
}

static int contains(Views *v, PyObject *name) {
	v->hold->touched = true;
	return PyDict_Contains(v->table->positions, name);
}

static PyObject *iterate(Views *v) {
	v->hold->touched = true;
	return PyObject_GetIter(v->table->names);
}

static PyObject *enter(Views *v, PyObject *unused) {
	v->hold->touched = true;
	return Py_NewRef((PyObject *)v);
}

bool add_views_type(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("raw", raw, METH_VARARGS | METH_KEYWORDS),
		METHOD("__enter__", enter, METH_NOARGS),
		METHOD("_private_bytes", private_bytes, METH_O),
		METHOD("_all", all_views, METH_NOARGS),
		METHOD("_spec", spec_of, METH_O),
		METHOD("_totals", totals, METH_NOARGS),
		METHOD("_allocate", allocate_targets, METH_FASTCALL),
		{0},
	};
	static PyType_Slot slots[] = {
		{Py_tp_methods, methods},   {Py_mp_subscript, get_item}, {Py_mp_length, length},
		{Py_sq_contains, contains}, {Py_tp_iter, iterate},	 {0},
	};
	static PyType_Spec spec = {"tensorferry._native.Views", sizeof(Views), 0, INTERNAL_BASE, slots};
	views_type = add_type(module, &spec, NULL);
	return views_type;
}
