#include "base.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

struct python py;
unsigned forks;

int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * SECOND + t.tv_nsec;
}

int64_t after(int64_t span) {
	return span == NEVER ? NEVER : now() + span;
}

struct timespec span_until(int64_t until) {
	int64_t span = MAX(until - now(), 0);
	return (struct timespec){span / SECOND, span % SECOND};
}

bool grow(void **items, size_t *capacity, size_t wanted, size_t size) {
	wanted = MAX(wanted, MAX(2 * *capacity, 256 / size));
	void *grown = reallocarray(*items, wanted, size);
	if (!grown) return false;
	*items = grown;
	*capacity = wanted;
	return true;
}

void check_alloc(bool allocated) {
	if (!allocated) Py_FatalError("tensorferry: out of memory");
}

void *zeroed(size_t size) {
	void *memory = calloc(1, size);
	check_alloc(memory);
	return memory;
}

static VECTOR(PyObject *) dropped;

void drop_later(PyObject *object) {
	if (object) PUSH(dropped, object);
}

void drop_pending(void) {
	if (!dropped.count) return;
	PyObject *type, *value, *traceback;
	PyErr_Fetch(&type, &value, &traceback);
	while (dropped.count) {
		PyObject *object = dropped.at[--dropped.count];
		Py_DECREF(object);
	}
	PyErr_Restore(type, value, traceback);
}

bool in_background(void *(*run)(void *), void *argument) {
	sigset_t all, old;
	sigfillset(&all);
	sigdelset(&all, SIGSEGV);
	sigdelset(&all, SIGBUS);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	pthread_t thread;
	bool started = !pthread_create(&thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (started) pthread_detach(thread);
	return started;
}

#define FORMAT(format) \
	({ \
		va_list arguments; \
		va_start(arguments, format); \
		PyObject *text_ = PyUnicode_FromFormatV(format, arguments); \
		va_end(arguments); \
		text_; \
	})

PyObject *new_failure(const char *code, const char *format, ...) {
	PyObject *failure = Py_BuildValue("(sN)", code, FORMAT(format));
	check_alloc(failure);
	return failure;
}

PyObject *raise_failure(PyObject *failure, PyObject *cause) {
	PyObject *error = PyObject_CallFunctionObjArgs(py.decode, failure, cause, NULL);
	if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	return NULL;
}

PyObject *take_message(void) {
	PyObject *type, *value, *traceback;
	PyErr_Fetch(&type, &value, &traceback);
	PyObject *message = PyObject_Str(value ? value : type);
	check_alloc(message);
	drop_later(type);
	drop_later(value);
	drop_later(traceback);
	return message;
}

bool refuse(const char *format, ...) {
	PyErr_Clear();
	PyObject *message = FORMAT(format);
	if (message) PyErr_SetObject(py.InvalidError, message);
	Py_XDECREF(message);
	return false;
}

bool refuse_type(const char *wanted, PyObject *value) {
	PyErr_Clear();
	PyObject *name = PyType_GetName(Py_TYPE(value));
	if (name) refuse("%s, not %U", wanted, name);
	Py_XDECREF(name);
	return false;
}

bool prefix_error(const char *format, ...) {
	if (!PyErr_ExceptionMatches(py.InvalidError)) return false;
	PyObject *type = PyErr_Occurred(), *message = take_message(), *words = FORMAT(format);
	if (words) PyErr_Format(type, "%U: %U", words, message);
	Py_XDECREF(words);
	Py_DECREF(message);
	drop_pending();
	return false;
}

bool read_seconds(const char *what, PyObject *value, int64_t *span) {
	double seconds = value == Py_None ? INFINITY : PyFloat_AsDouble(value);
	if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
	if (!(seconds >= 0))
		return refuse("%s must be None or a number of seconds that is not negative, not %R", what, value);
	*span = isinf(seconds) ? NEVER : (int64_t)ceil(MIN(seconds, 1e9) * 1e9);
	return true;
}

const char *read_text(const char *what, PyObject *value, Py_ssize_t *size) {
	if (!PyUnicode_CheckExact(value) && !PyUnicode_Check(value)) {
		char wanted[256];
		snprintf(wanted, sizeof wanted, "%s must be a str", what);
		refuse_type(wanted, value);
		return NULL;
	}
	const char *text = PyUnicode_AsUTF8AndSize(value, size);
	if (!text) refuse("%s is not valid Unicode text: %.80R", what, value);
	return text;
}

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base) {
	PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
	return type && !PyModule_AddType(module, type) ? type : NULL;
}

void free_object(void *object) {
	PyTypeObject *type = Py_TYPE((PyObject *)object);
	((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
	Py_DECREF(type);
}

bool expect_arguments(Py_ssize_t count, Py_ssize_t wanted) {
	if (count != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, count);
	return count == wanted;
}
