// Element types, as _tensors/dtypes.py lists them, and the sizes of tensors.

#include "table.h"

enum { MAX_DTYPES = 64 };
static DType dtypes[MAX_DTYPES]; // by code
static size_t dtype_count;

bool load_dtypes(void) {
	dtype_count = PyTuple_Size(py.DTYPES);
	for (size_t i = 1; i <= dtype_count; i++) {
		DType *d = &dtypes[i];
		PyObject *numpy, *torch;
		if (!PyArg_ParseTuple(PyTuple_GetItem(py.DTYPES, i - 1), "iUiOOi", &d->code, &d->name, &d->bits, &numpy,
				      &torch, &d->dlpack))
			return false;
	}
	return true;
}

DType *dtype_by_code(uint64_t code) {
	return code && code <= dtype_count ? &dtypes[code] : NULL;
}

DType *dtype_by_dlpack(int code, int bits) {
	static DType *last = &dtypes[1];
	for (size_t i = 1; i <= dtype_count && (last->dlpack != code || last->bits != bits); i++) last = &dtypes[i];
	return last->dlpack == code && last->bits == bits ? last : NULL;
}

DType *dtype_from(PyObject *function, PyObject *value) {
	PyObject *found = PyObject_CallFunctionObjArgs(function, value, NULL);
	DType *dtype = found ? dtype_by_code(PyLong_AsLong(PyTuple_GetItem(found, 0))) : NULL;
	Py_XDECREF(found);
	return dtype;
}

PyObject *shape_tuple(const int64_t *shape, int rank) {
	PyObject *tuple = PyTuple_New(rank);
	for (int i = 0; tuple && i < rank; i++) {
		PyObject *length = PyLong_FromLongLong(shape[i]);
		if (!length || PyTuple_SetItem(tuple, i, length)) Py_CLEAR(tuple);
	}
	return tuple;
}

PyObject *format_spec(const Spec *spec) {
	PyObject *tuple = shape_tuple(spec->shape, spec->rank), *list = tuple ? PySequence_List(tuple) : NULL;
	PyObject *text = list ? PyUnicode_FromFormat("%U%R", spec->dtype->name, list) : NULL;
	Py_XDECREF(tuple);
	Py_XDECREF(list);
	return text;
}

bool compute_size(Spec *spec) {
	int64_t bits = spec->dtype->bits;
	bool negative = false, overflows = false, empty = false;
	for (int i = 0; i < spec->rank; i++) {
		negative |= spec->shape[i] < 0;
		empty |= spec->shape[i] == 0;
		overflows |= __builtin_mul_overflow(bits, spec->shape[i], &bits);
	}
	spec->size = bits / 8;
	if (!negative && (empty || !overflows) && bits % 8 == 0) return true;
	PyObject *text = format_spec(spec);
	if (text) refuse("%U is not a whole number of bytes below 2^60", text);
	Py_XDECREF(text);
	return false;
}

void put_spec(Bytes *specs, const Spec *spec, uint64_t flags) {
	uint64_t head = spec->dtype->code | spec->rank << 8 | flags;
	put_raw(specs, &head, 8);
	put_raw(specs, spec->shape, 8 * spec->rank);
}
