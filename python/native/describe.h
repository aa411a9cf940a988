// Describing the passes of one send.
#ifndef DESCRIBE_H
#define DESCRIBE_H

#include "tensor.h"

typedef struct {
	uint64_t size;
	bool joined;
} Sized;

// A TableRange is where a table lies in the encoded passes.
typedef struct {
	size_t start, end;
	size_t names_size; // with their header
	size_t specs_size; // without
} TableRange;

// A Batch is passes as they go into a Send frame, and the memory that their bytes come from.
typedef struct {
	Inspection inspection;
	Bytes passes; // encoded, one after another
	size_t pass_count;
	PyObject *routes;       // a list of (pass, address), one for each destination
	VECTOR(Sized) sizes;       // of each tensor
	VECTOR(TableRange) tables; // those that are worth a slot
	uint64_t size;          // of all
	uint64_t span;          // the same with the arena's padding, which the dense sides count too
	Pieces host, device;
	int gpu;                // where the device pieces are
	PyObject *first_on_gpu; // a tensor's name
} Batch;

// A Message is a pass as its sender gave it. All references are borrowed.
typedef struct {
	PyObject *to, *tensors, *metadata, *ttl, *key;
	PyObject *enclosed; // the body of a frame that takes the pass, or None
	const Table *table; // in place of tensors, if their bytes are in the arena already
	PyObject *traceparent;
} Message;

bool batch_begin(Batch *batch, PyObject *stream);
// batch_add needs the worker's name, for the address of a key.
bool batch_add(Batch *batch, const Message *message, PyObject *worker);
// batch_add_all adds an iterable of the package's Message objects.
bool batch_add_all(Batch *batch, PyObject *messages, PyObject *worker);
// batch_end frees a batch, and drops its references later. Ending it again does nothing.
void batch_end(Batch *batch);

// describe_reservation reads a mapping from names to (shape, dtype).
Table *describe_reservation(PyObject *tensors);

#endif
