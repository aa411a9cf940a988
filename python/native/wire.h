// Frames, as docs/internals/protocol.md describes them: msgpack arrays behind a short header.
#ifndef WIRE_H
#define WIRE_H

#include "base.h"

// The frames that the module handles itself. The others are _protocol/frames.py's.
enum {
	WELCOME = 2, BYE, LEAVE, SEGMENT, RETIRE, SOURCE, SOURCE_GONE, CANCEL, REPLY,
	SEND = 12, RESERVE, RESERVED, COMMIT, ABORT, PROGRESS, LEND, RECALL, RETURN,
	RECV, FETCH, DELIVER, END, RELEASE, ADOPT,
	IMPORT = 34, UNIMPORT, PULL, NOTE,
	EVENTS = 41,
	OUTPUT = 49, WORK = 54, JOB_NEWS = 68, ASSIGN = 71,
	FORK = 80, HURRY = 83, SOON,
};

enum { FINISH = 1, FAIL, REQUEUE, ABANDON }; // the verdicts on a pass
enum { STAGED, ACCEPTED, DONE, STEPS };      // the steps of a send

enum {
	HEADER_SIZE = 5,
	ALIGN = 64,
	JOINED = 1 << 16, // in the first word of a spec
	NAME_END = 0xFF,
	MAX_FRAME = 64 << 20,
	MAX_FILES = 64,
	MAX_TENSORS = 1 << 18,
	MAX_PASSES = 1 << 16,
	MAX_RANK = 64,
	MAX_REASON = 4096,
	PLACE_SIZE = 16,
	TABLE_SLOTS = 16,
	MIN_KNOWN_TABLE = 256, // a smaller table is not worth a slot
	MAX_KNOWN_TABLE = 128 << 10,
};

static inline uint64_t aligned(uint64_t size) {
	return (size + ALIGN - 1) & -(uint64_t)ALIGN;
}

typedef VECTOR(char) Bytes;

// encode.c

void put_raw(Bytes *out, const void *data, size_t size);
void put_nil(Bytes *out);
void put_bool(Bytes *out, bool value);
void put_uint(Bytes *out, uint64_t value);
void put_text(Bytes *out, const char *text, size_t size);
void put_blob(Bytes *out, const void *data, size_t size);
void put_array(Bytes *out, size_t count);
void put_map(Bytes *out, size_t count);
// put_objects writes an array of None, bool, int, str, bytes, and lists, tuples and dicts of those.
bool put_objects(Bytes *out, PyObject *const *objects, Py_ssize_t count);

// decode.c

// decode_frame returns a frame's body as a tuple. Nothing else refers to its
// tuples that are not empty, so the caller may still replace their items.
PyObject *decode_frame(const char *body, size_t size);

// These read a field of a decoded array, or its zero value if it is nil or missing.
// One of another type is zero too, and sets an exception for the caller to look for.
uint64_t uint_field(PyObject *array, Py_ssize_t index);
bool bool_field(PyObject *array, Py_ssize_t index);
// typed_field returns a borrowed reference, or NULL as the zero value.
PyObject *typed_field(PyObject *array, Py_ssize_t index, PyTypeObject *type);
// failure_field is typed_field for a pair of a code and a message.
PyObject *failure_field(PyObject *array, Py_ssize_t index);

typedef struct {
	const char *data;
	size_t size;
} Blob;
Blob blob_field(PyObject *array, Py_ssize_t index);

// A Placer reads the places of tensors in their order. Those that lie together may have one place for all.
typedef struct {
	Blob places;
	bool together;
	uint64_t segment, offset, end; // of the latest tensor
} Placer;
bool placer_begin(Placer *p, Blob places, size_t tensors);
void placer_next(Placer *p, uint64_t size, bool joined);

// malformed raises Error for what a worker should never have sent, and returns false.
bool malformed(const char *what);

#endif
