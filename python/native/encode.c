// Writing msgpack.

#include "wire.h"

void put_raw(Bytes *out, const void *data, size_t size) {
	if (!size) return;
	check_alloc(MAKE_ROOM(*out, size));
	memcpy(out->at + out->count, data, size);
	out->count += size;
}

// put_tagged writes a tag, and then the low bytes of a number, highest first.
static void put_tagged(Bytes *out, uint8_t tag, uint64_t number, int bytes) {
	check_alloc(MAKE_ROOM(*out, 9));
	out->at[out->count++] = (char)tag;
	while (bytes--) out->at[out->count++] = (char)(number >> 8 * bytes);
}

// put_sized picks among the tags for numbers of 1, 2, 4 and 8 bytes, which follow each other.
static void put_sized(Bytes *out, uint8_t first_tag, uint64_t number) {
	int step = (number > UINT8_MAX) + (number > UINT16_MAX) + (number > UINT32_MAX);
	put_tagged(out, first_tag + step, number, 1 << step);
}

static void put_count(Bytes *out, uint8_t short_tag, uint8_t long_tag, size_t count) {
	if (count < 16)
		put_tagged(out, short_tag | count, 0, 0);
	else if (count <= UINT16_MAX)
		put_tagged(out, long_tag, count, 2);
	else
		put_tagged(out, long_tag + 1, count, 4);
}

void put_nil(Bytes *out) {
	put_tagged(out, 0xC0, 0, 0);
}

void put_bool(Bytes *out, bool value) {
	put_tagged(out, 0xC2 + value, 0, 0);
}

void put_uint(Bytes *out, uint64_t value) {
	if (value < 0x80)
		put_tagged(out, value, 0, 0);
	else
		put_sized(out, 0xCC, value);
}

void put_text(Bytes *out, const char *text, size_t size) {
	if (size < 32)
		put_tagged(out, 0xA0 | size, 0, 0);
	else
		put_sized(out, 0xD9, size);
	put_raw(out, text, size);
}

void put_blob(Bytes *out, const void *data, size_t size) {
	put_sized(out, 0xC4, size);
	put_raw(out, data, size);
}

void put_array(Bytes *out, size_t count) {
	put_count(out, 0x90, 0xDC, count);
}

void put_map(Bytes *out, size_t count) {
	put_count(out, 0x80, 0xDE, count);
}

static bool fits(const Bytes *out, size_t more) {
	if (out->count + more <= MAX_FRAME) return true;
	PyErr_Format(py.TooLargeError, "a request of %zu bytes is above the limit of %d", out->count + more, MAX_FRAME);
	return false;
}

static bool put_object(Bytes *out, PyObject *object) {
	Py_ssize_t size = 0;
	if (object == Py_None) {
		put_nil(out);
	} else if (PyBool_Check(object)) {
		put_bool(out, object == Py_True);
	} else if (PyLong_Check(object)) {
		uint64_t value = PyLong_AsUnsignedLongLong(object);
		if (PyErr_Occurred()) return refuse("%R is not a count below 2^64", object);
		put_uint(out, value);
	} else if (PyUnicode_Check(object)) {
		const char *text = read_text("a string", object, &size);
		if (!text || !fits(out, size)) return false;
		put_text(out, text, size);
	} else if (PyBytes_Check(object)) {
		if (!fits(out, size = PyBytes_Size(object))) return false;
		put_blob(out, PyBytes_AsString(object), size);
	} else if (PyList_Check(object) || PyTuple_Check(object)) {
		bool is_list = PyList_Check(object);
		put_array(out, size = Py_SIZE(object));
		for (Py_ssize_t i = 0; i < size; i++)
			if (!put_object(out, is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i))) return false;
	} else if (PyDict_Check(object)) {
		put_map(out, PyDict_Size(object));
		for (PyObject *key, *value; PyDict_Next(object, &size, &key, &value);)
			if (!put_object(out, key) || !put_object(out, value)) return false;
	} else {
		return refuse_type("a request holds numbers, text and lists", object);
	}
	return fits(out, 0);
}

bool put_objects(Bytes *out, PyObject *const *objects, Py_ssize_t count) {
	put_array(out, count);
	for (Py_ssize_t i = 0; i < count; i++)
		if (!put_object(out, objects[i])) return false;
	return true;
}
