// tensorferry._native: all that the client does for each tensor and each pass.
// _native.pyi says what it offers, and base.h what holds throughout.

#include "gpu.h"
#include "send.h"

static bool import_python(void) {
	static const struct {
		PyObject **to;
		const char *module, *name;
	} names[] = {
#define FROM(module, name) {&py.name, module, #name}
		FROM("collections.abc", Mapping),
		FROM("tensorferry._errors", Error),
		FROM("tensorferry._errors", InvalidError),
		FROM("tensorferry._errors", TooLargeError),
		FROM("tensorferry._errors", NotFoundError),
		FROM("tensorferry._errors", ClosedError),
		FROM("tensorferry._errors", DeviceError),
		FROM("tensorferry._errors", decode),
		FROM("tensorferry._errors", from_report),
		FROM("tensorferry._io.log", report_unasked),
		FROM("tensorferry._io.log", explain_wait),
		FROM("tensorferry._protocol.checks", traceparent),
		FROM("tensorferry._values", Message),
		FROM("tensorferry._values", Rows),
		FROM("tensorferry._values", Blocks),
		FROM("tensorferry._values", Raw),
		FROM("tensorferry._tensors.dtypes", DTYPES),
		FROM("tensorferry._tensors.dtypes", ARRAY_API),
		FROM("tensorferry._tensors.dtypes", from_numpy),
		FROM("tensorferry._tensors.dtypes", to_numpy),
		FROM("tensorferry._tensors.dtypes", parse_dtype),
		FROM("tensorferry._tensors.convert", convert),
		FROM("tensorferry._tensors.torch", torch_interface),
		FROM("tensorferry._tensors.torch", torch_dtype),
		FROM("tensorferry._tensors.torch", mark_written),
		FROM("tensorferry._cuda.streams", current_stream),
		FROM("tensorferry._cuda.streams", stream_handle),
	};
	for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
		PyObject *module = PyImport_ImportModule(names[i].module);
		*names[i].to = module ? PyObject_GetAttrString(module, names[i].name) : NULL;
		Py_XDECREF(module);
		if (!*names[i].to) return false;
	}
	return true;
}

static PyObject *encode(PyObject *module, PyObject *const *fields, Py_ssize_t count) {
	Bytes body = {0};
	PyObject *encoded = put_objects(&body, fields, count) ? PyBytes_FromStringAndSize(body.at, body.count) : NULL;
	CLEAR(body);
	return encoded;
}

static PyObject *decode(PyObject *module, PyObject *body) {
	char *data;
	Py_ssize_t size;
	return PyBytes_AsStringAndSize(body, &data, &size) ? NULL : decode_frame(data, size);
}

static PyObject *seconds(PyObject *module, PyObject *arguments) {
	const char *what;
	PyObject *value;
	int64_t span;
	if (!PyArg_ParseTuple(arguments, "sO", &what, &value) || !read_seconds(what, value, &span)) return NULL;
	return span == NEVER ? NONE : PyFloat_FromDouble((double)span / SECOND);
}

static PyObject *check_tensor(PyObject *module, PyObject *value) {
	Inspection in;
	Tensor tensor = {0};
	bool right = inspection_begin(&in, Py_None) && inspect(&in, value, &tensor);
	CLEAR(tensor.pieces);
	inspection_end(&in);
	drop_pending();
	return right ? NONE : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
	static PyMethodDef functions[] = {
		METHOD("encode", encode, METH_FASTCALL),
		METHOD("decode", decode, METH_O),
		METHOD("seconds", seconds, METH_VARARGS),
		METHOD("check_tensor", check_tensor, METH_O),
		METHOD("copy_out", copy_out, METH_FASTCALL),
		METHOD("gpu_uuid", gpu_uuid, METH_O),
		METHOD("warm_up_gpus", warm_up_gpus, METH_NOARGS),
		METHOD("before_fork", before_fork, METH_NOARGS),
		METHOD("after_fork_in_parent", after_fork_in_parent, METH_NOARGS),
		METHOD("after_fork_in_child", after_fork_in_child, METH_NOARGS),
		METHOD("before_hard_exit", before_hard_exit, METH_O),
		METHOD("report_unasked_failures", report_unasked_failures, METH_NOARGS),
		{0},
	};
	static PyModuleDef definition = {
		PyModuleDef_HEAD_INIT, .m_name = "tensorferry._native", .m_size = -1, .m_methods = functions,
	};
	configure_spin();
	PyObject *m = import_python() && load_dtypes() && load_numpy() ? PyModule_Create(&definition) : NULL;
	if (m && !(add_connection_type(m) && add_inbox_type(m) && add_send_type(m) && add_anchor_type(m) &&
		   add_views_type(m) && add_delivery_types(m) && add_space_type(m)))
		Py_CLEAR(m);
	return m;
}
