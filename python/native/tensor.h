// Finding the bytes of what users send and receive into, whichever library made it.
#ifndef TENSOR_H
#define TENSOR_H

#include "copy.h"
#include "table.h"

enum { HOST = -1 }; // in place of a GPU's ordinal

// An Inspection is what the tensors of one call share.
typedef struct {
	PyObject *stream; // a CUDA stream's handle, or None for the current one; borrowed
	// Lists of what keeps the bytes alive, in host memory and on a GPU. The second may be NULL.
	PyObject *owners, *gpu_owners;
	VECTOR(Pattern *) patterns;

	// The torch storage that was seen last. Views of one tensor tend to come together.
	PyObject *storage;
	uintptr_t storage_start, storage_end;
} Inspection;

// Memory is a tensor as its library has it. An element narrower than a byte takes a whole one.
typedef struct {
	int device;
	uintptr_t address;
	DType *dtype;
	int rank;
	int64_t shape[MAX_RANK], strides[MAX_RANK]; // strides count bytes
	bool writable, is_torch;
} Memory;

static inline int item_size(const DType *dtype) {
	return MAX(dtype->bits / 8, 1);
}

// memory.c

bool load_numpy(void);
// is_plain_tensor reports whether value is an ndarray or a torch tensor, and of no subclass.
bool is_plain_tensor(PyObject *value);
bool read_memory(Inspection *in, PyObject *value, Memory *out);
// new_array returns an array over data, and takes over the reference to its base. With
// no data, the array has memory of its own.
PyObject *new_array(DType *dtype, int rank, const int64_t *shape, void *data, bool writable, PyObject *base);
void *array_data(PyObject *array);
void make_read_only(PyObject *array);

// tensor.c

// A Tensor is a value as it travels: its spec, and pieces whose positions start at 0.
typedef struct {
	Spec spec;
	int64_t shape[MAX_RANK];
	int device;
	bool writable;
	PyObject *torch; // the torch tensor that it is or lies in, if any; borrowed
	Pieces pieces;   // it keeps its capacity from one value to the next
} Tensor;

bool inspection_begin(Inspection *in, PyObject *stream);
// inspection_end frees the patterns, and drops the owners later.
void inspection_end(Inspection *in);
// inspect reads an array, a tensor, Blocks, Raw, or whatever _tensors/convert.py takes.
bool inspect(Inspection *in, PyObject *value, Tensor *out);
// read_spec reads a dtype and a shape that a user wrote, into out->spec.
bool read_spec(PyObject *dtype, PyObject *shape, Tensor *out);
// overlaps_itself reports whether a target has the same memory twice. It sets no exception.
bool overlaps_itself(const Tensor *target);

// each_item calls visit with the keys and values of a mapping, in its order.
bool each_item(const char *wanted, PyObject *mapping, bool (*visit)(void *, PyObject *, PyObject *), void *argument);

#endif
