// Reading msgpack that another process wrote.

#include "wire.h"

// No frame that a client knows nests half as deep.
enum { MAX_DEPTH = 32 };

typedef struct {
	const uint8_t *at, *end;
	// Items that the arrays and maps being read have yet to get. Each takes a byte
	// at least, so this bounds the memory that a frame can ask for.
	size_t owed;
} Reader;

bool malformed(const char *what) {
	if (!PyErr_Occurred()) PyErr_Format(py.Error, "a frame is malformed: %s", what);
	return false;
}

static const char *take(Reader *r, uint64_t size) {
	if (size > (size_t)(r->end - r->at)) {
		malformed("it ends early");
		return NULL;
	}
	r->at += size;
	return (const char *)r->at - size;
}

static bool take_number(Reader *r, int bytes, uint64_t *number) {
	const char *data = take(r, bytes);
	*number = 0;
	for (int i = 0; data && i < bytes; i++) *number = *number << 8 | (uint8_t)data[i];
	return data;
}

static PyObject *read_value(Reader *r, int depth);

static bool expect_items(Reader *r, uint64_t items, int depth) {
	if (depth == MAX_DEPTH) return malformed("it nests too deeply");
	r->owed += items;
	return r->owed <= (size_t)(r->end - r->at) || malformed("it ends early");
}

static PyObject *read_item(Reader *r, int depth) {
	r->owed--;
	return read_value(r, depth + 1);
}

static PyObject *read_array(Reader *r, uint64_t count, int depth) {
	PyObject *array = expect_items(r, count, depth) ? PyTuple_New(count) : NULL;
	for (uint64_t i = 0; array && i < count; i++) {
		PyObject *item = read_item(r, depth);
		if (!item || PyTuple_SetItem(array, i, item)) Py_CLEAR(array);
	}
	return array;
}

static PyObject *read_map(Reader *r, uint64_t count, int depth) {
	PyObject *map = expect_items(r, 2 * count, depth) ? PyDict_New() : NULL;
	for (uint64_t i = 0; map && i < count; i++) {
		PyObject *key = read_item(r, depth);
		if (key && !PyUnicode_CheckExact(key)) malformed("a key is not text");
		PyObject *value = PyErr_Occurred() ? NULL : read_item(r, depth);
		if (!value || PyDict_SetItem(map, key, value)) Py_CLEAR(map);
		Py_XDECREF(key);
		Py_XDECREF(value);
	}
	return map;
}

// A worker may cut a message in the middle of a character.
static PyObject *read_string(Reader *r, uint64_t size) {
	const char *data = take(r, size);
	return data ? PyUnicode_DecodeUTF8(data, size, "replace") : NULL;
}

static PyObject *read_blob(Reader *r, uint64_t size) {
	const char *data = take(r, size);
	return data ? PyBytes_FromStringAndSize(data, size) : NULL;
}

static PyObject *read_value(Reader *r, int depth) {
	uint64_t tag, n;
	if (!take_number(r, 1, &tag)) return NULL;
	switch (tag) {
	case 0x00 ... 0x7F: return PyLong_FromLong(tag);
	case 0x80 ... 0x8F: return read_map(r, tag & 0x0F, depth);
	case 0x90 ... 0x9F: return read_array(r, tag & 0x0F, depth);
	case 0xA0 ... 0xBF: return read_string(r, tag & 0x1F);
	case 0xC0: return NONE;
	case 0xC2 ... 0xC3: return PyBool_FromLong(tag & 1);
	case 0xC4 ... 0xC6: return take_number(r, 1 << (tag - 0xC4), &n) ? read_blob(r, n) : NULL;
	// No field is a float. That of a later release is skipped like any unknown field.
	case 0xCA ... 0xCB: return take(r, 4 << (tag - 0xCA)) ? NONE : NULL;
	case 0xCC ... 0xCF: return take_number(r, 1 << (tag - 0xCC), &n) ? PyLong_FromUnsignedLongLong(n) : NULL;
	case 0xD0 ... 0xD3: {
		int bytes = 1 << (tag - 0xD0), unused = 64 - 8 * bytes;
		return take_number(r, bytes, &n) ? PyLong_FromLongLong((int64_t)(n << unused) >> unused) : NULL;
	}
	case 0xD9 ... 0xDB: return take_number(r, 1 << (tag - 0xD9), &n) ? read_string(r, n) : NULL;
	case 0xDC ... 0xDD: return take_number(r, 2 << (tag - 0xDC), &n) ? read_array(r, n, depth) : NULL;
	case 0xDE ... 0xDF: return take_number(r, 2 << (tag - 0xDE), &n) ? read_map(r, n, depth) : NULL;
	case 0xE0 ... 0xFF: return PyLong_FromLong((int8_t)tag);
	}
	malformed("it has a value of an unknown type");
	return NULL;
}

PyObject *decode_frame(const char *body, size_t size) {
	Reader r = {(const uint8_t *)body, (const uint8_t *)body + size, 0};
	PyObject *frame = read_value(&r, 0);
	if (frame && (!PyTuple_CheckExact(frame) || r.at != r.end)) {
		Py_CLEAR(frame);
		malformed("it is not one array");
	}
	return frame;
}

PyObject *typed_field(PyObject *array, Py_ssize_t index, PyTypeObject *type) {
	if (!array || index >= Py_SIZE(array)) return NULL;
	PyObject *value = PyTuple_GetItem(array, index);
	if (Py_IS_TYPE(value, type)) return value;
	if (value != Py_None) malformed("a field has the wrong type");
	return NULL;
}

uint64_t uint_field(PyObject *array, Py_ssize_t index) {
	PyObject *value = typed_field(array, index, &PyLong_Type);
	return value ? PyLong_AsUnsignedLongLongMask(value) : 0;
}

bool bool_field(PyObject *array, Py_ssize_t index) {
	return typed_field(array, index, &PyBool_Type) == Py_True;
}

PyObject *failure_field(PyObject *array, Py_ssize_t index) {
	PyObject *failure = typed_field(array, index, &PyTuple_Type);
	if (!failure) return NULL;
	if (typed_field(failure, 0, &PyUnicode_Type) && typed_field(failure, 1, &PyUnicode_Type)) return failure;
	malformed("an error lacks its code or its message");
	return NULL;
}

Blob blob_field(PyObject *array, Py_ssize_t index) {
	PyObject *value = typed_field(array, index, &PyBytes_Type);
	return value ? (Blob){PyBytes_AsString(value), Py_SIZE(value)} : (Blob){"", 0};
}

static void read_place(Placer *p) {
	memcpy(&p->segment, p->places.data, sizeof p->segment);
	memcpy(&p->offset, p->places.data + sizeof p->segment, sizeof p->offset);
	p->places.data += PLACE_SIZE;
}

bool placer_begin(Placer *p, Blob places, size_t tensors) {
	*p = (Placer){.places = places, .together = places.size == PLACE_SIZE && tensors != 1};
	if (p->together) read_place(p);
	p->end = p->offset;
	return p->together || places.size == PLACE_SIZE * tensors || malformed("its places do not match its tensors");
}

void placer_next(Placer *p, uint64_t size, bool joined) {
	if (!p->together) {
		read_place(p);
	} else if (size) {
		p->offset = joined ? p->end : aligned(p->end);
		p->end = p->offset + size;
	}
}
