// Dtypes, and the names and shapes of a pass.
#ifndef TABLE_H
#define TABLE_H

#include "wire.h"

// dtypes.c

typedef struct {
	int code, bits;
	int dlpack; // its code there, or -1
	PyObject *name;
	PyObject *numpy; // NULL until it is needed
} DType;

enum { U8 = 2, F4 = 22 };

bool load_dtypes(void);
// These two return NULL, and set no exception, if there is no such dtype.
DType *dtype_by_code(uint64_t code);
DType *dtype_by_dlpack(int code, int bits);
// dtype_from asks a Python function for the code of value.
DType *dtype_from(PyObject *function, PyObject *value);

typedef struct {
	DType *dtype;
	int rank;
	const int64_t *shape;
	uint64_t size;
} Spec;

// compute_size sets spec->size, or refuses a shape that has none.
bool compute_size(Spec *spec);
// format_spec returns a spec as messages show it, such as "F32[4, 2]".
PyObject *format_spec(const Spec *spec);
PyObject *shape_tuple(const int64_t *shape, int rank);
void put_spec(Bytes *specs, const Spec *spec, uint64_t flags);

// table.c

// A Table never changes, and the passes of a model's steps share one.
typedef struct {
	size_t references, count;
	uint64_t size;
	Bytes encoded_names, encoded_specs;
	PyObject *names;     // a tuple
	PyObject *positions; // a dict, by name
	Spec specs[];
} Table;

// A table's shapes lie in its encoded specs, each after the word that has its flags.
static inline bool table_is_joined(const Table *table, size_t position) {
	return table->specs[position].shape[-1] & JOINED;
}

Table *table_decode(Blob names, Blob specs);
void table_release(Table *table);
// table_find returns a tensor's position, or -1 with NotFoundError.
Py_ssize_t table_find(const Table *table, PyObject *name);

#endif
