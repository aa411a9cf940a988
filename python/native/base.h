// What every file of the module uses.
//
// The GIL guards all state, unless a field says otherwise. Code that changes a
// connection's state runs no Python and keeps the GIL, so neither another thread
// nor a signal handler ever finds a step half done. That is why references which
// may run a finalizer are dropped with drop_later.
//
// A function that returns bool or a pointer reports failure by false or NULL, with
// a Python exception set, unless its comment says otherwise.
#ifndef BASE_H
#define BASE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Later headers make Py_RETURN_NONE skip a reference that Python 3.11 still counts.
#define NONE Py_NewRef(Py_None)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)

// Times are nanoseconds of the monotonic clock.
#define MICROSECOND ((int64_t)1000)
#define MILLISECOND ((int64_t)1000000)
#define SECOND ((int64_t)1000000000)
#define NEVER INT64_MAX
int64_t now(void);
// after returns the time that lies a span ahead. NEVER stays NEVER.
int64_t after(int64_t span);
// span_until returns how long it is until a time, as the kernel takes that.
struct timespec span_until(int64_t until);

// A Node is a link of a circular list, or that list's head.
typedef struct Node {
	struct Node *previous, *next;
} Node;

static inline void node_init(Node *n) {
	n->previous = n->next = n;
}

// linked reports whether a node is in a list, or whether a head has any node.
static inline bool linked(const Node *n) {
	return n->next != n;
}

// link_before adds n to the end of a list, if at is its head.
static inline void link_before(Node *at, Node *n) {
	*n = (Node){at->previous, at};
	at->previous->next = n;
	at->previous = n;
}

static inline void unlink_node(Node *n) {
	n->previous->next = n->next;
	n->next->previous = n->previous;
	node_init(n);
}

#define OWNER(node, type, member) ((type *)((char *)(node) - offsetof(type, member)))

// EACH visits a list. The body may unlink the item that it has, but no other.
#define EACH(type, item, head, member) \
	for (Node *at_ = (head)->next, *next_ = at_->next; at_ != (head); at_ = next_, next_ = at_->next) \
		for (type *item = OWNER(at_, type, member); item; item = NULL)

// A VECTOR is a growing array. Its zero value is empty.
#define VECTOR(type) \
	struct { \
		type *at; \
		size_t count, capacity; \
	}

// MAKE_ROOM makes room for more items, and reports whether there was memory. It sets no exception.
#define MAKE_ROOM(v, more) \
	((v).capacity - (v).count >= (more) || \
	 grow((void **)&(v).at, &(v).capacity, (v).count + (more), sizeof *(v).at))
// PUSH is for arrays whose length the protocol's limits bound. Without memory it aborts.
#define PUSH(v, ...) (check_alloc(MAKE_ROOM(v, 1)), (v).at[(v).count++] = (__VA_ARGS__))
#define CLEAR(v) (free((v).at), (v).at = NULL, (v).count = (v).capacity = 0)

bool grow(void **items, size_t *capacity, size_t wanted, size_t size);
void check_alloc(bool allocated);
// zeroed is calloc for small records.
void *zeroed(size_t size);

// drop_later takes over a reference, which may be NULL, until drop_pending.
void drop_later(PyObject *object);
// drop_pending may run any Python code. It leaves a pending exception as it is.
void drop_pending(void);

// in_background runs a function on a new thread that takes no signals, and reports
// whether there is one. It sets no exception.
bool in_background(void *(*run)(void *), void *argument);

// forks counts the forks that lie between the program's start and this process.
extern unsigned forks;

// What the module takes from the package's Python.
extern struct python {
	PyObject *Error, *InvalidError, *TooLargeError, *NotFoundError, *ClosedError, *DeviceError;
	PyObject *decode, *from_report, *report_unasked, *explain_wait;
	PyObject *Mapping, *Message, *Rows, *Blocks, *Raw;
	PyObject *DTYPES, *ARRAY_API, *from_numpy, *to_numpy, *parse_dtype;
	PyObject *convert, *traceparent;
	PyObject *torch_interface, *torch_dtype, *mark_written, *current_stream, *stream_handle;
} py;

// new_failure returns the tuple (code, message), as a worker would send it. Errors
// are kept in that form, and become exceptions on the thread that raises them.
PyObject *new_failure(const char *code, const char *format, ...);
// raise_failure returns NULL. cause is the failure for which this side gave up, or NULL.
PyObject *raise_failure(PyObject *failure, PyObject *cause);
// take_message clears the exception, and returns its text.
PyObject *take_message(void);
// refuse raises InvalidError, and returns false.
bool refuse(const char *format, ...);
// refuse_type is refuse for a value that is not of the wanted type.
bool refuse_type(const char *wanted, PyObject *value);
// prefix_error puts words in front of a pending InvalidError, and returns false.
bool prefix_error(const char *format, ...);

// read_seconds reads a time-out or a ttl as a span. None and infinity are NEVER.
bool read_seconds(const char *what, PyObject *value, int64_t *span);
// read_text returns the UTF-8 of a str, which lasts as long as that does.
const char *read_text(const char *what, PyObject *value, Py_ssize_t *size);

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);
// free_object ends a tp_dealloc.
void free_object(void *object);
bool expect_arguments(Py_ssize_t count, Py_ssize_t wanted);

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
#define INTERNAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)
#define INTERNAL_BASE (INTERNAL_TYPE | Py_TPFLAGS_BASETYPE)

#endif
