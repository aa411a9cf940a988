// Reading NumPy arrays and DLPack tensors, and making arrays.

#include "abi.h"
#include "tensor.h"

static struct {
	PyTypeObject *array;
	PyObject *(*new_array)(PyTypeObject *, PyObject *dtype, int rank, const int64_t *shape, const int64_t *strides,
			       void *data, int flags, PyObject *);
	int (*set_base)(PyObject *array, PyObject *base);
	// The dtype that was looked up last.
	PyObject *last;
	DType *last_found;
} numpy;

// A Method of torch's takes no arguments. Calling its C function saves a third of the time.
typedef struct {
	PyObject *unbound;
	PyCFunction function; // NULL if it is not built in
} Method;

static int read_method(PyObject *pair, void *out) {
	Method *m = out;
	PyObject *bound;
	if (!PyArg_ParseTuple(pair, "OO", &m->unbound, &bound)) return false;
	bool is_plain = PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS;
	m->function = is_plain ? PyCFunction_GetFunction(bound) : NULL;
	return true;
}

static PyObject *call(const Method *m, PyObject *self) {
	return m->function ? m->function(self, NULL) : PyObject_CallFunctionObjArgs(m->unbound, self, NULL);
}

// What _tensors/torch.py tells of torch, once the program has imported it.
static struct {
	PyObject *all, *Tensor, *Parameter, *to_dlpack;
	Method is_neg, is_conj, storage_of, start_of, size_of;
	const DlpackExchange *exchange; // from torch 2.10
} torch;

bool load_numpy(void) {
	void **table = PyCapsule_GetPointer(py.ARRAY_API, NULL);
	if (!table) return false;
	numpy.array = table[NUMPY_ARRAY_TYPE];
	numpy.new_array = table[NUMPY_NEW_FROM_DESCR];
	numpy.set_base = table[NUMPY_SET_BASE_OBJECT];
	return true;
}

static bool load_torch(void) {
	PyObject *all = PyObject_CallNoArgs(py.torch_interface), *table;
	if (!all || all == Py_None) {
		Py_XDECREF(all);
		return all;
	}
	torch.all = all;
	if (!PyArg_ParseTuple(all, "OOOOO&O&O&O&O&", &torch.Tensor, &torch.Parameter, &torch.to_dlpack, &table, read_method,
			      &torch.is_neg, read_method, &torch.is_conj, read_method, &torch.storage_of, read_method,
			      &torch.start_of, read_method, &torch.size_of))
		return false;
	const char *name = "dlpack_exchange_api";
	const DlpackExchange *exchange = PyCapsule_IsValid(table, name) ? PyCapsule_GetPointer(table, name) : NULL;
	if (exchange && exchange->major == 1 && exchange->describe) torch.exchange = exchange;
	return true;
}

PyObject *new_array(DType *dtype, int rank, const int64_t *shape, void *data, bool writable, PyObject *base) {
	PyObject *array = NULL;
	if (!dtype->numpy) dtype->numpy = PyObject_CallFunction(py.to_numpy, "i", dtype->code);
	if (dtype->numpy)
		array = numpy.new_array(numpy.array, Py_NewRef(dtype->numpy), rank, shape, NULL, data,
					data && writable ? NUMPY_WRITABLE : 0, NULL);
	if (!array)
		Py_XDECREF(base);
	else if (base && numpy.set_base(array, base))
		Py_CLEAR(array);
	return array;
}

void *array_data(PyObject *array) {
	return ((NumpyArray *)array)->data;
}

void make_read_only(PyObject *array) {
	((NumpyArray *)array)->flags &= ~NUMPY_WRITABLE;
}

static bool check_rank(int rank) {
	return (rank >= 0 && rank <= MAX_RANK) || refuse("rank %d is above the limit of %d", rank, MAX_RANK);
}

static bool read_array(Inspection *in, PyObject *value, Memory *m) {
	NumpyArray *array = (NumpyArray *)value;
	while (array->dtype != numpy.last) {
		PyObject *dtype = Py_NewRef(array->dtype);
		DType *found = dtype_from(py.from_numpy, dtype);
		drop_later(found ? numpy.last : dtype);
		if (!found) return false;
		numpy.last = dtype;
		numpy.last_found = found;
	}
	if (!check_rank(array->rank)) return false;
	m->device = HOST;
	m->address = (uintptr_t)array->data;
	m->dtype = numpy.last_found;
	m->rank = array->rank;
	m->writable = array->flags & NUMPY_WRITABLE;
	for (int i = 0; i < m->rank; i++) {
		m->shape[i] = array->shape[i];
		m->strides[i] = array->strides[i];
	}
	return !PyList_Append(in->owners, value);
}

static bool read_dlpack(const DlpackTensor *t, Memory *m) {
	if (t->device_type != DLPACK_CPU && t->device_type != DLPACK_CUDA && t->device_type != DLPACK_PINNED)
		return refuse("it is on a device of DLPack type %d, neither the CPU nor CUDA", t->device_type);
	m->dtype = t->lanes == 1 ? dtype_by_dlpack(t->code, t->bits) : NULL;
	if (!m->dtype) return refuse("its DLPack dtype (code %d, %d bits) is not one of safetensors", t->code, t->bits);
	if (!check_rank(t->rank)) return false;
	m->device = t->device_type == DLPACK_CUDA ? t->device : HOST;
	m->address = (uintptr_t)t->data + t->offset;
	m->rank = t->rank;
	m->writable = true;
	uint64_t item = item_size(m->dtype), dense = item;
	for (int i = t->rank - 1; i >= 0; i--) {
		m->shape[i] = t->shape[i];
		m->strides[i] = t->strides ? t->strides[i] * item : dense;
		dense *= t->shape[i];
	}
	return true;
}

// The capsule is left unconsumed, so that dropping it runs the producer's deleter.
static bool read_capsule(PyObject *capsule, Memory *m) {
	if (PyCapsule_IsValid(capsule, "dltensor")) return read_dlpack(PyCapsule_GetPointer(capsule, "dltensor"), m);
	const char *name = "dltensor_versioned";
	const DlpackVersioned *v = PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
	if (!v || v->major != 1) return refuse("its __dlpack__ gave no capsule of DLPack 1");
	if (!read_dlpack(&v->tensor, m)) return false;
	m->writable = !(v->flags & (DLPACK_READ_ONLY | DLPACK_COPIED));
	return true;
}

static bool keep(Inspection *in, const Memory *m, PyObject *owner) {
	if (m->device != HOST && !in->gpu_owners && !(in->gpu_owners = PyList_New(0))) return false;
	return !PyList_Append(m->device == HOST ? in->owners : in->gpu_owners, owner);
}

static bool call_for_size(const Method *method, PyObject *self, uint64_t *size) {
	PyObject *result = call(method, self);
	*size = result ? PyLong_AsSize_t(result) : 0;
	Py_XDECREF(result);
	return !PyErr_Occurred();
}

// keep_storage makes a torch storage the owner, since a tensor can be given another
// while it is being sent. It refuses a tensor whose bytes are not all in there.
static bool keep_storage(Inspection *in, PyObject *storage, const Memory *m) {
	if (storage != in->storage) {
		uint64_t start, size;
		if (!call_for_size(&torch.start_of, storage, &start) || !call_for_size(&torch.size_of, storage, &size) ||
		    !keep(in, m, storage))
			return false;
		in->storage = storage;
		in->storage_start = start;
		in->storage_end = start ? start + size : 0;
	}
	__int128 low = m->address, high = low + item_size(m->dtype);
	for (int i = 0; i < m->rank; i++) {
		if (!m->shape[i]) return true;
		__int128 reach = (__int128)(m->shape[i] - 1) * m->strides[i];
		*(reach < 0 ? &low : &high) += reach;
	}
	return (low >= in->storage_start && high <= in->storage_end) ||
	       refuse("its storage has %zu bytes, which do not hold all of its elements",
		      (size_t)(in->storage_end - in->storage_start));
}

static bool returns_false(const Method *method, PyObject *tensor) {
	PyObject *answer = call(method, tensor);
	Py_XDECREF(answer);
	return answer == Py_False;
}

// DLPack gives torch's integers of fewer than 8 bits as bytes.
static bool has_true_dtype(PyObject *tensor, const DType *dtype) {
	enum { DLPACK_INT, DLPACK_UINT };
	static PyObject *bytes[2], *name;
	if (item_size(dtype) != 1 || dtype->dlpack > DLPACK_UINT) return true;
	if (!name) name = PyUnicode_InternFromString("dtype");
	if (!bytes[dtype->dlpack]) bytes[dtype->dlpack] = PyObject_CallFunction(py.torch_dtype, "i", (int)dtype->code);
	PyObject *has = name && bytes[dtype->dlpack] ? PyObject_GetAttr(tensor, name) : NULL;
	Py_XDECREF(has);
	return has && has == bytes[dtype->dlpack];
}

// read_plain_torch reads a tensor whose bytes are simply its values. For any other it
// returns false, perhaps without an exception.
static bool read_plain_torch(Inspection *in, PyObject *tensor, Memory *m) {
	bool read;
	if (torch.exchange) {
		DlpackTensor described;
		read = !torch.exchange->describe(tensor, &described) && read_dlpack(&described, m);
	} else {
		PyObject *capsule = PyObject_CallFunctionObjArgs(torch.to_dlpack, tensor, NULL);
		read = capsule && read_capsule(capsule, m);
		Py_XDECREF(capsule);
	}
	// DLPack says nothing of lazy conjugate and negative views.
	enum { DLPACK_COMPLEX = 5 };
	if (!read || !has_true_dtype(tensor, m->dtype) || !returns_false(&torch.is_neg, tensor)) return false;
	if (m->dtype->dlpack == DLPACK_COMPLEX && !returns_false(&torch.is_conj, tensor)) return false;

	PyObject *storage = call(&torch.storage_of, tensor);
	m->is_torch = storage && keep_storage(in, storage, m);
	Py_XDECREF(storage);
	return m->is_torch;
}

// read_converted leaves a value to _tensors/convert.py, which also words the refusals.
static bool read_converted(Inspection *in, PyObject *value, Memory *m) {
	PyObject *converted = PyObject_CallFunctionObjArgs(py.convert, value, in->stream, NULL), *data, *storage;
	int writable, code;
	bool read = converted && PyArg_ParseTuple(converted, "OpiO", &data, &writable, &code, &storage) &&
		    (Py_IS_TYPE(data, numpy.array) ? read_array(in, data, m) : read_capsule(data, m));
	if (read) {
		m->writable &= writable;
		m->is_torch = storage != Py_None;
		if (code) m->dtype = dtype_by_code(code);
		read = m->is_torch ? keep_storage(in, storage, m)
				   : keep(in, m, data) && keep(in, m, value);
	}
	Py_XDECREF(converted);
	return read;
}

bool is_plain_tensor(PyObject *value) {
	PyObject *type = (PyObject *)Py_TYPE(value);
	return type == (PyObject *)numpy.array || type == torch.Tensor || type == torch.Parameter;
}

bool read_memory(Inspection *in, PyObject *value, Memory *m) {
	PyObject *type = (PyObject *)Py_TYPE(value);
	m->is_torch = false;
	if (type == (PyObject *)numpy.array) return read_array(in, value, m);
	if (!torch.all && !load_torch()) return false;
	if (type == torch.Tensor || type == torch.Parameter) {
		if (read_plain_torch(in, value, m)) return true;
		if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
		PyErr_Clear();
	}
	return read_converted(in, value, m);
}
