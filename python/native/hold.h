// Mappings of workers' arenas, holds on their bytes, and the objects that show those.
#ifndef HOLD_H
#define HOLD_H

#include "table.h"

typedef struct Connection Connection;

// mapping.c

// A Mapping is one segment in this process. It keeps no file descriptor.
typedef struct Mapping {
	_Atomic size_t references; // threads without the GIL have some
	char *at;
	char *private; // a private mapping of it, from which others are made; it may be NULL
	char *copy;    // during a fork, what the child gets in place of a writable one
	size_t size;
	bool writable, spilled;
	unsigned forks; // when it was made

	struct Pin *pin;              // its registration with CUDA, once that was asked for
	void (*unpin)(struct Pin *); // it runs on a background thread
} Mapping;

Mapping *mapping_open(int fd, size_t size, bool writable);
Mapping *mapping_retain(Mapping *mapping);
void mapping_release(Mapping *mapping);
// map_privately returns pages that show a range until they are written, or NULL if
// the kernel cannot. It sets no exception.
char *map_privately(const Mapping *mapping, const char *at, size_t size);
void unmap_private(char *at, size_t size);

// A Source is a worker whose arena this process maps: the client's own, or a peer of that.
typedef struct {
	size_t references;
	uint64_t id, generation;
	PyObject *name;
	int pipe; // while it is open, the peer keeps what it lent the client's worker
	VECTOR(struct Segment {
		uint64_t id;
		Mapping *mapping;
	}) segments;
} Source;

// source_new takes over pipe, which may be -1.
Source *source_new(uint64_t id, PyObject *name, uint64_t generation, int pipe);
void source_release(Source *source);
void source_close_pipe(Source *source);
// source_retire forgets a segment, and source_forget all of them.
void source_retire(Source *source, uint64_t id);
void source_forget(Source *source);
// source_locate returns the mapping that has all of a range.
Mapping *source_locate(const Source *source, uint64_t id, bool writable, uint64_t offset, uint64_t size);

// hold.c

typedef struct {
	Mapping *mapping; // NULL for an empty tensor, and once it has been given back
	char *at;
	uint64_t size;
	uint32_t users; // the offer, and each anchor
	bool offered;
} Place;

// A Hold is the worker's hold on one delivery, for this process. A tensor is given
// back once its pass no longer offers it and no anchor of it is alive.
typedef struct {
	Node link;              // among its connection's holds, until it is spent and has its verdict
	Node dirty;             // among those with positions in freed
	Connection *connection; // on which it is held
	Source *source;         // NULL once it is spent
	uint64_t delivery, shipment;
	uint64_t unsent; // the id of its reservation, while that must still be aborted
	size_t count;
	size_t live; // the places with users, and one for the offer of the whole
	VECTOR(uint32_t) freed; // positions of which the worker has not been told

	bool owned;     // its Views object lives
	bool offered;
	bool undecided; // a caller has it from a channel, and it awaits a verdict
	bool touched;   // that caller has used it
	bool one_of_many;
	bool returning; // it has been dropped untouched, and goes back with its neighbours
	bool writable;
	Place places[];
} Hold;

Hold *hold_new(Connection *c, Source *source, const Table *table, Blob places, bool writable);
// hold_decide gives a verdict, unless there has been one. reason is a str, or NULL.
void hold_decide(Hold *hold, int verdict, PyObject *reason);
// hold_close gives a verdict likewise, and stops offering all tensors.
void hold_close(Hold *hold, int verdict);
// hold_withdraw stops offering one tensor. hold_settle must follow.
void hold_withdraw(Hold *hold, size_t position);
// hold_settle tells the worker of all that has been freed.
void hold_settle(Hold *hold);
// hold_disown ends the Views object's use of a hold that it has closed.
void hold_disown(Hold *hold);
// hold_is_untouched reports whether it is one of many passes, and its caller has not used it.
bool hold_is_untouched(const Hold *hold);
// holds_return requeues those that are returning, in the order in which they came.
void holds_return(Connection *c);
// hold_move asks the owner of the bytes to hold them on another connection, and returns the call.
PyObject *hold_move(Hold *hold, Connection *to);

// An Anchor keeps one tensor's bytes. It is the base of a view.
typedef struct {
	PyObject_HEAD
	Hold *hold;
	uint32_t position;
	char *private; // pages of its own, if any
	size_t private_size;
} Anchor;

// anchor_new needs the tensor to be offered.
Anchor *anchor_new(Hold *hold, size_t position);
bool add_anchor_type(PyObject *module);

// views.c

// Views is a received pass or a reservation.
typedef struct {
	PyObject_HEAD
	Hold *hold;
	Table *table;
	PyObject *client; // which must not be collected while this is open
	PyObject *metadata, *traceparent;
	bool redelivered;
	PyObject *handed; // of a reservation: a list of weak references to its views
} Views;

extern PyTypeObject *views_type;

// views_new returns an object of a subclass, and takes over the reference to table.
Views *views_new(PyObject *type, Connection *c, Source *source, Table *table, Blob places, bool writable);
// views_anchor returns an anchor of the tensor, or raises ClosedError.
Anchor *views_anchor(Views *views, size_t position);
void views_close(Views *views, int verdict);
void views_free(Views *views);
// views_bytes returns a tensor's bytes as a view, or with private as writable ones of the caller's own.
PyObject *views_bytes(Views *views, PyObject *name, bool private);
bool add_views_type(PyObject *module);

// delivery.c

// delivery_new makes the Pass for a decoded delivery.
PyObject *delivery_new(Connection *c, PyObject *delivery);
bool add_delivery_types(PyObject *module);

// space.c

// space_new makes the Reservation for a Reserved frame.
PyObject *space_new(Connection *c, Table *table, PyObject *frame);
bool add_space_type(PyObject *module);

// copyout.c

PyObject *copy_out(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *allocate_targets(Views *views, PyObject *const *arguments, Py_ssize_t count);

#endif
