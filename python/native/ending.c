// How a pass that is dropped came to that, and how the program ended.
//
// Python frees the variables of a function that raised only with the exception's traceback: at
// the end of an except block, with a task or a future, or after the program's last line. No
// exception is pending then, so this looks for the traceback's destructor on the C stack.
//
// Python tells no exit handler the exit status. So the verdicts of a program that is ending
// are left to a handler of the C library, which gets it.

#include "connection.h"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

bool is_failure(PyObject *error) {
	if (error == Py_None || PyErr_GivenExceptionMatches(error, PyExc_GeneratorExit)) return false;
	if (!PyErr_GivenExceptionMatches(error, PyExc_SystemExit)) return true;
	PyObject *code = PyObject_GetAttrString(error, "code");
	bool failed = !code || PyObject_IsTrue(code);
	Py_XDECREF(code);
	PyErr_Clear();
	return failed;
}

bool is_failing(void) {
	if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_StopIteration) ||
	    PyErr_ExceptionMatches(PyExc_StopAsyncIteration))
		return false;
	PyObject *type, *error, *traceback;
	PyErr_Fetch(&type, &error, &traceback);
	PyErr_NormalizeException(&type, &error, &traceback);
	bool failed = is_failure(error);
	PyErr_Restore(type, error, traceback);
	return failed;
}

typedef struct {
	int callers, frames;
	bool found;
} Search;

// A frame that another frame frees has returned: it was only the caller of one in the traceback.
static _Unwind_Reason_Code visit_caller(struct _Unwind_Context *context, void *argument) {
	enum { MAX_CALLERS = 32 };
	static void *free_traceback, *free_frame, *interpreter;
	if (!free_traceback) {
		free_traceback = PyType_GetSlot(&PyTraceBack_Type, Py_tp_dealloc);
		free_frame = PyType_GetSlot(dlsym(RTLD_DEFAULT, "PyFrame_Type"), Py_tp_dealloc);
		interpreter = dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault");
	}
	Search *s = argument;
	void *function = (void *)_Unwind_GetRegionStart(context);
	s->found = function == free_traceback;
	s->frames += function == free_frame;
	bool over = s->found || s->frames > 1 || function == interpreter || ++s->callers == MAX_CALLERS;
	return over ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static bool is_freed_by_traceback(void) {
	Search s = {0};
	_Unwind_Backtrace(visit_caller, &s);
	return s.found;
}

// runs_child reports whether the current frame is the one that runs a child of multiprocessing.
static bool runs_child(void) {
	PyObject *module = PyDict_GetItemString(PyEval_GetGlobals(), "__name__");
	return module && PyUnicode_Check(module) && !PyUnicode_CompareWithASCIIString(module, "multiprocessing.process");
}

// A program that embeds Python has no command line of Python's, and goes on between its calls.
static bool runs_script(void) {
	PyObject *command = PySys_GetObject("orig_argv");
	return syscall(SYS_gettid) == getpid() && command && PyObject_IsTrue(command) > 0 && !PySys_GetObject("ps1");
}

DropCause drop_cause(void) {
	if (PyErr_Occurred()) return is_failing() ? BY_EXCEPTION : BY_CHOICE;
	if (!is_freed_by_traceback()) return BY_CHOICE;
	return (PyEval_GetFrame() ? runs_child() : runs_script()) ? BY_EXIT : BY_EXCEPTION;
}

// After a failure the worker gets only the EOF, and puts the passes back.
static void send_held_back(int status, void *unused) {
	EACH(Connection, c, &connections, all)
		if (c->exiting && !(status & 0xFF)) flush_at_exit(c);
}

PyObject *before_hard_exit(PyObject *module, PyObject *status) {
	send_held_back(PyObject_IsTrue(status), NULL);
	return PyErr_Occurred() ? NULL : NONE;
}

void hold_back_until_exit(Connection *c) {
	static bool registered;
	if (!registered) registered = !on_exit(send_held_back, NULL);
	if (!registered) return;
	flush(c);
	c->exiting = true;
	c->busy++;
	Py_INCREF((PyObject *)c);
}
