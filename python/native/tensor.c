// Turning a value into a spec and pieces.

#include "tensor.h"

bool inspection_begin(Inspection *in, PyObject *stream) {
	*in = (Inspection){.stream = stream, .owners = PyList_New(0)};
	return in->owners;
}

void inspection_end(Inspection *in) {
	for (size_t i = 0; i < in->patterns.count; i++) free(in->patterns.at[i]);
	CLEAR(in->patterns);
	drop_later(in->owners);
	drop_later(in->gpu_owners);
	in->owners = in->gpu_owners = NULL;
}

// collapse describes a memory's dimensions from first on with the fewest of a
// pattern. It returns NULL if they are row-major.
static const Pattern *collapse(Inspection *in, const Memory *m, int first) {
	int64_t run = item_size(m->dtype);
	int d = m->rank - 1;
	for (; d >= first && (m->shape[d] == 1 || m->strides[d] == run); d--) run *= m->shape[d];
	if (d < first) return NULL;

	Pattern *p = zeroed(sizeof *p + (d + 1) * sizeof *p->dimensions);
	PUSH(in->patterns, p);
	p->run = run;
	for (; d >= first; d--) {
		if (m->shape[d] == 1) continue;
		int last = p->rank - 1;
		if (p->rank && m->strides[d] == (__int128)p->dimensions[last].count * p->dimensions[last].stride) {
			p->dimensions[last].count *= m->shape[d];
		} else {
			p->dimensions[p->rank].count = m->shape[d];
			p->dimensions[p->rank++].stride = m->strides[d];
		}
	}
	return p;
}

// adopt gives a tensor the dtype and shape of a memory. torch counts F4 elements in pairs.
static bool adopt(Tensor *t, const Memory *m, PyObject *value) {
	t->spec = (Spec){m->dtype, m->rank, t->shape, 0};
	for (int i = 0; i < m->rank; i++) t->shape[i] = m->shape[i];
	if (m->dtype->code == F4) {
		if (!m->rank) t->shape[t->spec.rank++] = 1;
		t->shape[t->spec.rank - 1] *= 2;
	}
	t->device = m->device;
	t->writable = m->writable;
	t->torch = m->is_torch ? value : NULL;
	t->pieces.count = 0;
	return compute_size(&t->spec);
}

static bool inspect_whole(Inspection *in, PyObject *value, Tensor *t) {
	Memory m;
	if (!read_memory(in, value, &m) || !adopt(t, &m, value)) return false;
	if (t->spec.size)
		PUSH(t->pieces, (Piece){.spread = m.address, .pattern = collapse(in, &m, 0), .size = t->spec.size});
	return true;
}

// read_integer takes any integer type but bool. It may set an exception.
static bool read_integer(PyObject *value, int64_t *out) {
	if (!value || PyBool_Check(value)) return false;
	*out = PyLong_AsLongLong(value);
	return !PyErr_Occurred();
}

bool read_spec(PyObject *dtype, PyObject *shape, Tensor *t) {
	DType *known = dtype_from(py.parse_dtype, dtype);
	if (!known) return false;
	PyObject *lengths = PySequence_Tuple(shape);
	if (!lengths) return refuse("%R is not a shape", shape);
	Py_ssize_t rank = Py_SIZE(lengths);
	bool read = rank <= MAX_RANK || refuse("rank %zd is above the limit of %d", rank, MAX_RANK);
	for (Py_ssize_t i = 0; read && i < rank; i++)
		read = read_integer(PyTuple_GetItem(lengths, i), &t->shape[i]) || refuse("%R is not a shape", shape);
	Py_DECREF(lengths);
	t->spec = (Spec){known, rank, t->shape, 0};
	return read && compute_size(&t->spec);
}

static bool inspect_raw(Inspection *in, PyObject *const *fields, Tensor *t) {
	if (!inspect_whole(in, fields[0], t)) return false;
	uint64_t size = t->spec.size;
	if (!read_spec(fields[1], fields[2], t)) return false;
	if (t->spec.size == size) return true;
	PyObject *text = format_spec(&t->spec);
	if (text) refuse("%U takes %zu bytes, and its data has %zu", text, (size_t)t->spec.size, (size_t)size);
	Py_XDECREF(text);
	return false;
}

typedef VECTOR(int64_t) Ids;

static bool read_ids(PyObject *given, int64_t limit, Ids *ids) {
	PyObject *list = PyObject_HasAttrString(given, "tolist") ? PyObject_CallMethod(given, "tolist", NULL)
								 : Py_NewRef(given);
	if (!list) return false;
	PyObject *tuple = PySequence_Check(list) ? PySequence_Tuple(list) : NULL;
	Py_DECREF(list);
	const char *wanted = "its block ids must be a list of integers";
	bool read = tuple || refuse(wanted);
	for (Py_ssize_t i = 0; read && i < Py_SIZE(tuple); i++) {
		int64_t id = 0;
		if (!read_integer(PyTuple_GetItem(tuple, i), &id))
			read = refuse(wanted);
		else if (id < 0 || id >= limit)
			read = refuse("block %lld is not among the %lld of its cache", (long long)id, (long long)limit);
		PUSH(*ids, id);
	}
	Py_XDECREF(tuple);
	return read;
}

// add_blocks adds a piece for each id and each index of the dimensions before dim.
static bool add_blocks(Inspection *in, const Memory *cache, int dim, const Ids *ids, Tensor *t) {
	uint64_t outer = 1;
	for (int d = 0; d < dim; d++) outer *= cache->shape[d];
	if (!MAKE_ROOM(t->pieces, outer * ids->count)) {
		PyErr_NoMemory();
		return false;
	}
	Piece piece = {.pattern = collapse(in, cache, dim + 1), .size = t->spec.size / outer / ids->count};
	for (uint64_t i = 0; i < outer; i++) {
		uintptr_t start = cache->address;
		uint64_t rest = i;
		for (int d = dim - 1; d >= 0; rest /= cache->shape[d--]) start += rest % cache->shape[d] * cache->strides[d];
		for (size_t k = 0; k < ids->count; k++) {
			piece.spread = start + ids->at[k] * cache->strides[dim];
			add_piece(&t->pieces, piece);
			piece.dense = piece.position += piece.size;
		}
	}
	return true;
}

static bool inspect_blocks(Inspection *in, PyObject *const *fields, Tensor *t) {
	Memory cache;
	int64_t dim;
	if (!read_memory(in, fields[0], &cache)) return false;
	if (!read_integer(fields[2], &dim) || dim < -cache.rank || dim >= cache.rank)
		return refuse("a cache of rank %d has no dimension %R", cache.rank, fields[2]);
	if (dim < 0) dim += cache.rank;

	Ids ids = {0};
	bool read = read_ids(fields[1], cache.shape[dim], &ids);
	cache.shape[dim] = ids.count;
	read = read && adopt(t, &cache, fields[0]) && (!t->spec.size || add_blocks(in, &cache, dim, &ids, t));
	CLEAR(ids);
	return read;
}

static bool inspect_record(Inspection *in, PyObject *record, const char *const names[3],
			   bool (*read)(Inspection *, PyObject *const *, Tensor *), Tensor *t) {
	PyObject *fields[3] = {0};
	bool found = true;
	for (int i = 0; found && i < 3; i++) found = (fields[i] = PyObject_GetAttrString(record, names[i]));
	found = found && read(in, fields, t);
	for (int i = 0; i < 3; i++) Py_XDECREF(fields[i]);
	return found;
}

bool inspect(Inspection *in, PyObject *value, Tensor *t) {
	static const char *const blocks[] = {"cache", "ids", "dim"}, *const raw[] = {"data", "dtype", "shape"};
	if (is_plain_tensor(value)) return inspect_whole(in, value, t);
	if (PyObject_TypeCheck(value, (PyTypeObject *)py.Blocks))
		return inspect_record(in, value, blocks, inspect_blocks, t);
	if (PyObject_TypeCheck(value, (PyTypeObject *)py.Raw)) return inspect_record(in, value, raw, inspect_raw, t);
	return inspect_whole(in, value, t);
}

static int by_address(const void *a, const void *b) {
	uintptr_t x = ((const Piece *)a)->spread, y = ((const Piece *)b)->spread;
	return (x > y) - (x < y);
}

bool overlaps_itself(const Tensor *t) {
	if (!t->pieces.count) return false;
	const Pattern *pattern = t->pieces.at[0].pattern;
	// Each stride must step over all that the dimensions of smaller strides reach.
	for (int d = 0; pattern && d < pattern->rank; d++) {
		uint64_t stride = llabs(pattern->dimensions[d].stride), reach = pattern->run;
		for (int e = 0; e < pattern->rank; e++) {
			uint64_t other = llabs(pattern->dimensions[e].stride);
			if (e != d && other <= stride) reach += other * (pattern->dimensions[e].count - 1);
		}
		if (stride < reach) return true;
	}
	if (t->pieces.count == 1) return false;

	Pieces sorted = {0};
	for (size_t i = 0; i < t->pieces.count; i++) PUSH(sorted, t->pieces.at[i]);
	qsort(sorted.at, sorted.count, sizeof(Piece), by_address);
	bool overlaps = false;
	for (size_t i = 1; i < sorted.count; i++)
		overlaps |= sorted.at[i].spread - sorted.at[i - 1].spread < (pattern ? pattern->run : sorted.at[i - 1].size);
	CLEAR(sorted);
	return overlaps;
}

bool each_item(const char *wanted, PyObject *mapping, bool (*visit)(void *, PyObject *, PyObject *), void *argument) {
	PyObject *key, *value;
	bool visited = true;
	if (PyDict_CheckExact(mapping)) {
		Py_ssize_t size = PyDict_Size(mapping);
		for (Py_ssize_t at = 0; visited && PyDict_Next(mapping, &at, &key, &value);) {
			// A visit may run Python, which may change the dict.
			visited = visit(argument, Py_NewRef(key), Py_NewRef(value));
			Py_DECREF(key);
			Py_DECREF(value);
		}
		return visited && (PyDict_Size(mapping) == size || refuse("the dict changed while it was being read"));
	}
	int is_mapping = PyObject_IsInstance(mapping, py.Mapping);
	if (is_mapping <= 0) return !is_mapping && refuse_type(wanted, mapping);
	PyObject *items = PyMapping_Items(mapping);
	for (Py_ssize_t i = 0; items && visited && i < PyList_Size(items); i++)
		visited = PyArg_ParseTuple(PyList_GetItem(items, i), "OO", &key, &value) && visit(argument, key, value);
	Py_XDECREF(items);
	return items && visited;
}
