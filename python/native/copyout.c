// Copying tensors out of the arena, into memory of the caller's own.

#include "fresh.h"
#include "gpu.h"

// What one call copies. Its inspection's owners have an anchor of each source too.
typedef struct {
	Inspection inspection;
	Views *from;
	Tensor target;
	PyObject *torch_targets; // a list
	Pieces to_host;
	VECTOR(Upload) uploads; // one for each GPU
} Reading;

static bool check_target(const Spec *spec, const Tensor *t) {
	bool same = spec->dtype == t->spec.dtype && spec->rank == t->spec.rank &&
		    !memcmp(spec->shape, t->shape, 8 * spec->rank);
	if (!same) {
		PyObject *is = format_spec(spec), *target = is ? format_spec(&t->spec) : NULL;
		if (target) refuse("it is %U, and its target is %U", is, target);
		Py_XDECREF(is);
		Py_XDECREF(target);
		return false;
	}
	if (!t->writable) return refuse("its target is not a writable tensor");
	return !overlaps_itself(t) || refuse("its target has the same memory more than once");
}

static Upload *upload_to(Reading *r, int ordinal) {
	for (size_t i = 0; i < r->uploads.count; i++)
		if (r->uploads.at[i].gpu->ordinal == ordinal) return &r->uploads.at[i];
	Gpu *gpu = gpu_get(ordinal);
	if (!gpu) return NULL;
	PUSH(r->uploads, (Upload){.gpu = gpu});
	return &r->uploads.at[r->uploads.count - 1];
}

static bool add_target(void *reading, PyObject *name, PyObject *value) {
	Reading *r = reading;
	Tensor *t = &r->target;
	Py_ssize_t position = table_find(r->from->table, name);
	Anchor *anchor = position < 0 ? NULL : views_anchor(r->from, position);
	bool kept = anchor && !PyList_Append(r->inspection.owners, (PyObject *)anchor);
	Py_XDECREF((PyObject *)anchor);
	if (!kept) return false;
	if (!inspect(&r->inspection, value, t) || !check_target(&r->from->table->specs[position], t))
		return prefix_error("tensor %R", name);
	if (t->torch && PyList_Append(r->torch_targets, t->torch)) return false;

	const Place *place = &r->from->hold->places[position];
	Upload *upload = NULL;
	if (t->pieces.count && t->device != HOST && !(upload = upload_to(r, t->device))) return false;
	for (size_t i = 0; i < t->pieces.count; i++) {
		Piece piece = t->pieces.at[i];
		piece.position = piece.dense = (uintptr_t)place->at + piece.position;
		piece.starts_tensor = !i;
		if (upload)
			upload_add(upload, r->from->hold->connection, place->mapping, piece);
		else
			add_piece(&r->to_host, piece);
	}
	return true;
}

static bool add_all(Reading *r, PyObject *copies) {
	for (Py_ssize_t i = 0; i < PyList_Size(copies); i++) {
		PyObject *targets;
		if (!PyArg_ParseTuple(PyList_GetItem(copies, i), "O!O", views_type, &r->from, &targets)) return false;
		r->from->hold->touched = true;
		if (!each_item("the targets must be a mapping from names", targets, add_target, r)) return false;
	}
	return !PyErr_Occurred();
}

// mark_written lets autograd see that tensors which it may have saved have changed.
static bool mark_written(PyObject *tensors) {
	PyObject *result = PyList_Size(tensors) ? PyObject_CallFunctionObjArgs(py.mark_written, tensors, NULL) : NONE;
	Py_XDECREF(result);
	return result;
}

// copy_out takes a list of (pass, targets), a stream, whether to wait for a GPU, and whether
// the targets have been in use. Nothing is copied unless every target is right.
PyObject *copy_out(PyObject *module, PyObject *const *a, Py_ssize_t count) {
	PyObject *stream = expect_arguments(count, 4) ? read_stream(a[1]) : NULL;
	if (!stream) return NULL;
	Reading r = {.torch_targets = PyList_New(0)};
	bool copied = r.torch_targets && inspection_begin(&r.inspection, stream) && add_all(&r, a[0]) &&
		      (a[3] != Py_True || mark_written(r.torch_targets));
	for (size_t i = 0; i < r.uploads.count; i++) {
		// If its worker dies meanwhile, the hold moves on, and nothing else keeps this connection.
		Connection *c = (Connection *)Py_NewRef((PyObject *)r.from->hold->connection);
		c->busy++;
		copied = copied && upload_run(&r.uploads.at[i], c, &r.inspection, a[2] == Py_True);
		c->busy--;
		if (c->failure) notify_background(c);
		drop_later((PyObject *)c);
		upload_free(&r.uploads.at[i]);
	}
	if (copied && a[3] != Py_True) prepare_fresh(&r.to_host);
	copied = copied && copy_interruptibly(&r.to_host, SCATTER);
	CLEAR(r.uploads);
	CLEAR(r.to_host);
	CLEAR(r.target.pieces);
	inspection_end(&r.inspection);
	drop_later(r.torch_targets);
	Py_DECREF(stream);
	drop_pending();
	return copied ? NONE : NULL;
}

typedef struct {
	PyObject *empty, *options; // torch.empty, and its keyword arguments
	const DType *dtype;        // which those have
} Factory;

static PyObject *allocate(Factory *f, const Spec *spec) {
	if (spec->dtype != f->dtype) {
		PyObject *dtype = PyObject_CallFunction(py.torch_dtype, "i", spec->dtype->code);
		bool set = dtype && !PyDict_SetItemString(f->options, "dtype", dtype);
		Py_XDECREF(dtype);
		if (!set) return NULL;
		f->dtype = spec->dtype;
	}
	int64_t shape[MAX_RANK];
	memcpy(shape, spec->shape, 8 * spec->rank);
	if (spec->dtype->code == F4) { // torch counts its elements in pairs
		if (shape[spec->rank - 1] % 2) {
			refuse("torch needs an even last dimension for F4, not %lld", (long long)shape[spec->rank - 1]);
			return NULL;
		}
		shape[spec->rank - 1] /= 2;
	}
	PyObject *arguments = Py_BuildValue("(N)", shape_tuple(shape, spec->rank));
	PyObject *tensor = arguments ? PyObject_Call(f->empty, arguments, f->options) : NULL;
	Py_XDECREF(arguments);
	return tensor;
}

// allocate_targets takes names or None, torch.empty and a device, and returns a dict of new tensors.
PyObject *allocate_targets(Views *v, PyObject *const *a, Py_ssize_t count) {
	if (!expect_arguments(count, 3)) return NULL;
	v->hold->touched = true;
	PyObject *names = PySequence_Tuple(a[0] == Py_None ? v->table->names : a[0]);
	Factory factory = {a[1], names ? Py_BuildValue("{sO}", "device", a[2]) : NULL, NULL};
	PyObject *targets = factory.options ? PyDict_New() : NULL;
	for (Py_ssize_t i = 0; targets && i < Py_SIZE(names); i++) {
		PyObject *name = PyTuple_GetItem(names, i);
		Py_ssize_t position = table_find(v->table, name);
		PyObject *tensor = position < 0 ? NULL : allocate(&factory, &v->table->specs[position]);
		if (!tensor) prefix_error("tensor %R", name);
		if (!tensor || PyDict_SetItem(targets, name, tensor)) Py_CLEAR(targets);
		Py_XDECREF(tensor);
	}
	Py_XDECREF(names);
	Py_XDECREF(factory.options);
	return targets;
}
