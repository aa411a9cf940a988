// The parts of NumPy's and DLPack's C interfaces that we use, declared here so that
// one build serves every release of NumPy and torch. tests/abi_check.c compares
// them with those projects' headers.
#ifndef ABI_H
#define ABI_H

#include "base.h"

// The start of an ndarray, which is the same in NumPy 1 and 2.
typedef struct {
	PyObject_HEAD
	char *data;
	int rank;
	Py_ssize_t *shape, *strides;
	PyObject *base, *dtype;
	int flags;
} NumpyArray;

enum { NUMPY_WRITABLE = 0x400 };

// Places in NumPy's table of functions.
enum { NUMPY_ARRAY_TYPE = 2, NUMPY_NEW_FROM_DESCR = 94, NUMPY_SET_BASE_OBJECT = 282 };

typedef struct {
	void *data;
	int32_t device_type, device;
	int32_t rank;
	uint8_t code, bits;
	uint16_t lanes;
	int64_t *shape, *strides;
	uint64_t offset;
} DlpackTensor;

typedef struct {
	uint32_t major, minor;
	void *context, *deleter;
	uint64_t flags;
	DlpackTensor tensor;
} DlpackVersioned;

// A type's table of functions that describe its tensors without making an object.
typedef struct {
	uint32_t major, minor;
	void *previous, *allocate, *export_managed, *import_managed;
	int (*describe)(void *tensor, DlpackTensor *out);
} DlpackExchange;

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3 };
enum { DLPACK_READ_ONLY = 1, DLPACK_COPIED = 2 };

#endif
