#include "table.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the protocol's words are read in place");

// A model's steps repeat their names and shapes byte for byte, so tables are remembered.
enum { CACHED = 61, MAX_CACHED_SIZE = 1 << 20 };
static Table *cache[CACHED];

static Table **cache_slot(Blob names, Blob specs) {
	uint64_t hash = names.size * 31 + specs.size;
	for (size_t i = 0; i < MIN(names.size, 32); i++) hash = hash * 31 + names.data[i];
	for (size_t i = 0; i < MIN(specs.size, 64); i++) hash = hash * 31 + specs.data[i];
	return &cache[hash % CACHED];
}

static bool same(const Bytes *kept, Blob blob) {
	return kept->count == blob.size && (!blob.size || !memcmp(kept->at, blob.data, blob.size));
}

static bool read_names(Table *t, Blob names) {
	for (size_t i = 0; i < t->count; i++) {
		size_t size = (char *)memchr(names.data, NAME_END, names.size) - names.data;
		PyObject *name = PyUnicode_DecodeUTF8(names.data, size, NULL);
		if (!name || PyTuple_SetItem(t->names, i, name)) return false;
		PyObject *position = PyLong_FromSize_t(i);
		bool added = position && !PyDict_SetItem(t->positions, name, position);
		Py_XDECREF(position);
		if (!added) return false;
		names = (Blob){names.data + size + 1, names.size - size - 1};
	}
	return (!names.size && (size_t)PyDict_Size(t->positions) == t->count) || malformed("its names are wrong");
}

static bool read_specs(Table *t) {
	const int64_t *word = (int64_t *)t->encoded_specs.at;
	size_t left = t->encoded_specs.count / 8;
	for (size_t i = 0; i < t->count; i++) {
		size_t rank = left ? *word >> 8 & 0xFF : 0;
		if (rank >= left || rank > MAX_RANK) return malformed("its shapes are wrong");
		Spec *spec = &t->specs[i];
		*spec = (Spec){dtype_by_code(*word & 0xFF), rank, word + 1, 0};
		if (!spec->dtype) {
			PyErr_Format(py.Error, "tensor %R has dtype %d, which this client does not know",
				     PyTuple_GetItem(t->names, i), (int)(*word & 0xFF));
			return false;
		}
		if (!compute_size(spec)) return false;
		t->size += spec->size;
		word += 1 + rank;
		left -= 1 + rank;
	}
	return true;
}

static Table *build(Blob names, Blob specs) {
	size_t count = 0;
	for (size_t i = 0; i < names.size; i++) count += (uint8_t)names.data[i] == NAME_END;
	if (count > MAX_TENSORS) {
		PyErr_Format(py.TooLargeError, "%zu tensors are above the limit of %d", count, MAX_TENSORS);
		return NULL;
	}
	Table *t = zeroed(sizeof *t + count * sizeof(Spec));
	t->references = 1;
	t->count = count;
	put_raw(&t->encoded_names, names.data, names.size);
	put_raw(&t->encoded_specs, specs.data, specs.size);
	t->names = PyTuple_New(count);
	t->positions = PyDict_New();
	if (t->names && t->positions && read_names(t, names) && read_specs(t)) return t;
	table_release(t);
	return NULL;
}

Table *table_decode(Blob names, Blob specs) {
	if (names.size + specs.size > MAX_CACHED_SIZE) return build(names, specs);
	Table **slot = cache_slot(names, specs);
	if (!*slot || !same(&(*slot)->encoded_specs, specs) || !same(&(*slot)->encoded_names, names)) {
		Table *built = build(names, specs);
		if (!built) return NULL;
		table_release(*slot);
		*slot = built;
	}
	(*slot)->references++;
	return *slot;
}

void table_release(Table *t) {
	if (!t || --t->references) return;
	CLEAR(t->encoded_names);
	CLEAR(t->encoded_specs);
	Py_XDECREF(t->names);
	Py_XDECREF(t->positions);
	free(t);
}

Py_ssize_t table_find(const Table *t, PyObject *name) {
	PyObject *position = PyDict_GetItemWithError(t->positions, name);
	if (position) return PyLong_AsSsize_t(position);
	if (PyErr_Occurred()) return -1;

	enum { LISTED = 8 };
	PyObject *known = PyUnicode_FromString(t->count ? "" : "none");
	for (size_t i = 0; known && i < MIN(t->count, LISTED); i++)
		PyUnicode_AppendAndDel(&known, PyUnicode_FromFormat(i ? ", %R" : "%R", PyTuple_GetItem(t->names, i)));
	if (known)
		PyErr_Format(py.NotFoundError, "there is no tensor %R; there are %U%s", name, known,
			     t->count > LISTED ? ", ..." : "");
	Py_XDECREF(known);
	return -1;
}
