#include "describe.h"

// The pass that is being described.
typedef struct {
	Batch *batch;
	Bytes names, specs;
	Tensor tensor;
} Draft;

static void draft_init(Draft *d, Batch *batch) {
	d->batch = batch;
	d->names = d->specs = (Bytes){0};
	d->tensor.pieces = (Pieces){0};
}

static void draft_free(Draft *d) {
	CLEAR(d->names);
	CLEAR(d->specs);
	CLEAR(d->tensor.pieces);
}

static bool too_large(const char *what, size_t count, int limit) {
	PyErr_Format(py.TooLargeError, "%zu %s are above the limit of %d", count, what, limit);
	return false;
}

// fits leaves room for a frame's other fields. A worker's own limit is lower, and says more.
static bool fits(size_t size) {
	return size <= MAX_FRAME - KIB || too_large("bytes of names, shapes and metadata", size, MAX_FRAME - KIB);
}

// add_name adds a name, and a dot and a row's number unless that is negative.
static bool add_name(Draft *d, PyObject *name, int64_t row) {
	Py_ssize_t size;
	const char *text = read_text("a tensor's name", name, &size);
	if (!text || !fits(d->names.count + d->specs.count + size)) return false;
	put_raw(&d->names, text, size);
	char suffix[24], *start = suffix + sizeof suffix;
	*--start = (char)NAME_END;
	if (row >= 0) {
		do *--start = '0' + row % 10;
		while (row /= 10);
		*--start = '.';
	}
	put_raw(&d->names, start, suffix + sizeof suffix - start);
	return true;
}

static bool add_spec(Draft *d, const Spec *spec, uint64_t flags) {
	Batch *b = d->batch;
	if (b->sizes.count == MAX_TENSORS) {
		PyErr_Format(py.TooLargeError, "its batch is above the limit of %d tensors", MAX_TENSORS);
		return false;
	}
	put_spec(&d->specs, spec, flags);
	PUSH(b->sizes, (Sized){spec->size, flags & JOINED});
	return true;
}

static bool add_pieces(Batch *b, const Tensor *t, PyObject *name) {
	if (!t->spec.size) return true;
	if (b->span + t->spec.size > (uint64_t)1 << 60) return refuse("its batch has more than 2^60 bytes");
	if (t->device != HOST && b->gpu == HOST) {
		b->gpu = t->device;
		b->first_on_gpu = Py_NewRef(name);
	}
	if (t->device != HOST && t->device != b->gpu)
		return refuse("%R is on cuda:%d, but %R is on cuda:%d", name, t->device, b->first_on_gpu, b->gpu);

	Pieces *pieces = t->device == HOST ? &b->host : &b->device;
	if (!MAKE_ROOM(*pieces, t->pieces.count)) {
		PyErr_NoMemory();
		return false;
	}
	for (size_t i = 0; i < t->pieces.count; i++) {
		Piece piece = t->pieces.at[i];
		piece.dense = b->span + piece.position;
		piece.position += b->size;
		piece.starts_tensor = !i;
		add_piece(pieces, piece);
	}
	b->size += t->spec.size;
	b->span += aligned(t->spec.size);
	return true;
}

// add_rows describes each row as a tensor. The rows stay together, and so move as one piece.
static bool add_rows(Draft *d, PyObject *name, PyObject *names) {
	const Spec *whole = &d->tensor.spec;
	if (!whole->rank) return refuse("it has rank 0, and so no rows");
	int64_t count = whole->shape[0];
	if (count > MAX_TENSORS) return too_large("rows", count, MAX_TENSORS);
	if (names && Py_SIZE(names) != count)
		return refuse("it has %lld rows and %zd names", (long long)count, Py_SIZE(names));
	Spec row = {whole->dtype, whole->rank - 1, whole->shape + 1, 0};
	bool added = compute_size(&row);
	for (int64_t i = 0; added && i < count; i++)
		added = (names ? add_name(d, PyTuple_GetItem(names, i), -1) : add_name(d, name, i)) &&
			add_spec(d, &row, i ? JOINED : 0);
	return added;
}

static bool inspect_rows(Draft *d, PyObject *name, PyObject *rows) {
	PyObject *tensor = PyObject_GetAttrString(rows, "tensor");
	PyObject *given = tensor ? PyObject_GetAttrString(rows, "names") : NULL, *names = NULL;
	bool added = given && inspect(&d->batch->inspection, tensor, &d->tensor);
	if (added && given != Py_None)
		added = (names = PySequence_Tuple(given)) || refuse_type("its names must be a list", given);
	added = added && add_rows(d, name, names);
	Py_XDECREF(tensor);
	Py_XDECREF(given);
	Py_XDECREF(names);
	return added;
}

static bool add_tensor(void *draft, PyObject *name, PyObject *value) {
	Draft *d = draft;
	bool added;
	if (!is_plain_tensor(value) && PyObject_TypeCheck(value, (PyTypeObject *)py.Rows))
		added = inspect_rows(d, name, value);
	else if (add_name(d, name, -1))
		added = inspect(&d->batch->inspection, value, &d->tensor) && add_spec(d, &d->tensor.spec, 0);
	else
		return false;
	return (added && add_pieces(d->batch, &d->tensor, name)) || prefix_error("tensor %R", name);
}

static bool put_string(Bytes *out, const char *what, PyObject *value) {
	Py_ssize_t size;
	const char *text = read_text(what, value, &size);
	if (!text || !fits(out->count + size)) return false;
	put_text(out, text, size);
	return true;
}

// add_route takes over the reference to address.
static bool add_route(Batch *b, PyObject *address) {
	PyObject *route = Py_BuildValue("(nN)", (Py_ssize_t)b->pass_count, address);
	bool added = route && !PyList_Append(b->routes, route);
	Py_XDECREF(route);
	return added && (Py_SIZE(b->routes) <= MAX_PASSES || too_large("destinations", Py_SIZE(b->routes), MAX_PASSES));
}

static bool put_addresses(Batch *b, PyObject *to) {
	if (!PyUnicode_Check(to) && !PyList_Check(to) && !PyTuple_Check(to) && !PyAnySet_Check(to))
		return refuse("the destination must be an address or a list of them, not %R", to);
	PyObject *all = PyUnicode_Check(to) ? PyTuple_Pack(1, to) : PySequence_Tuple(to);
	if (!all) return false;
	put_array(&b->passes, Py_SIZE(all));
	bool added = true;
	for (Py_ssize_t i = 0; added && i < Py_SIZE(all); i++) {
		PyObject *address = PyTuple_GetItem(all, i);
		added = put_string(&b->passes, "an address", address) && add_route(b, Py_NewRef(address));
	}
	Py_DECREF(all);
	return added;
}

static bool put_key(Batch *b, PyObject *key, PyObject *worker) {
	if (key == Py_None) {
		put_text(&b->passes, "", 0);
		return true;
	}
	return put_string(&b->passes, "a key", key) &&
	       (!PyUnicode_GetLength(key) || add_route(b, PyUnicode_FromFormat("%U/%U", worker, key)));
}

typedef struct {
	Bytes encoded;
	size_t count;
} Entries;

static bool add_entry(void *entries, PyObject *name, PyObject *value) {
	Entries *e = entries;
	e->count++;
	if (!put_string(&e->encoded, "a name in the metadata", name)) return false;
	if (PyUnicode_Check(value)) return put_string(&e->encoded, "a value in the metadata", value);
	char wanted[256];
	snprintf(wanted, sizeof wanted, "the metadata '%.200s' must be a str", PyUnicode_AsUTF8AndSize(name, NULL));
	return refuse_type(wanted, value);
}

static bool put_metadata(Bytes *out, PyObject *metadata) {
	Entries e = {0};
	bool read = metadata == Py_None || each_item("the metadata must be a mapping", metadata, add_entry, &e);
	if (e.count)
		put_map(out, e.count);
	else
		put_nil(out);
	put_raw(out, e.encoded.at, e.encoded.count);
	CLEAR(e.encoded);
	return read;
}

static void put_columns(Batch *b, const Bytes *names, const Bytes *specs) {
	size_t start = b->passes.count, size = names->count + specs->count;
	put_blob(&b->passes, names->at, names->count);
	size_t names_size = b->passes.count - start;
	put_blob(&b->passes, specs->at, specs->count);
	if (size >= MIN_KNOWN_TABLE && size <= MAX_KNOWN_TABLE)
		PUSH(b->tables, (TableRange){start, b->passes.count, names_size, specs->count});
}

static bool put_table(Batch *b, const Message *m) {
	if (m->table) {
		put_columns(b, &m->table->encoded_names, &m->table->encoded_specs);
		b->size += m->table->size;
		return true;
	}
	Draft d;
	draft_init(&d, b);
	const char *wanted = "unless send_object sends them, the tensors must be a mapping from names";
	bool read = each_item(wanted, m->tensors, add_tensor, &d);
	put_columns(b, &d.names, &d.specs);
	draft_free(&d);
	return read;
}

static bool put_traceparent(Bytes *out, PyObject *given) {
	PyObject *checked = PyObject_CallFunctionObjArgs(py.traceparent, given, NULL);
	bool put = checked && put_string(out, "the traceparent", checked);
	Py_XDECREF(checked);
	return put;
}

bool batch_add(Batch *b, const Message *m, PyObject *worker) {
	int64_t ttl;
	bool traced = m->traceparent != Py_None;
	put_array(&b->passes, traced ? 8 : m->enclosed == Py_None ? 6 : 7);
	if (!put_addresses(b, m->to) || !put_key(b, m->key, worker) || !read_seconds("the ttl", m->ttl, &ttl)) return false;
	put_uint(&b->passes, ttl == NEVER ? 0 : MAX((ttl + MICROSECOND - 1) / MICROSECOND, 1));
	if (!put_table(b, m) || !put_metadata(&b->passes, m->metadata)) return false;
	if (m->enclosed != Py_None) {
		char *body;
		Py_ssize_t size;
		if (PyBytes_AsStringAndSize(m->enclosed, &body, &size) || !add_route(b, PyUnicode_FromString("a graph")))
			return false;
		put_blob(&b->passes, body, size);
	} else if (traced) {
		put_nil(&b->passes);
	}
	if (traced && !put_traceparent(&b->passes, m->traceparent)) return false;
	b->pass_count++;
	return fits(b->passes.count);
}

static bool add_message(Batch *b, PyObject *object, PyObject *worker) {
	if (!PyObject_TypeCheck(object, (PyTypeObject *)py.Message))
		return refuse_type("a batch is a list of Message", object);
	enum { FIELDS = 6 };
	static const char *const names[FIELDS] = {"to", "tensors", "metadata", "ttl", "key", "traceparent"};
	static PyObject *interned[FIELDS];
	PyObject *f[FIELDS] = {0};
	bool added = true;
	for (int i = 0; added && i < FIELDS; i++) {
		if (!interned[i]) interned[i] = PyUnicode_InternFromString(names[i]);
		f[i] = interned[i] ? PyObject_GetAttr(object, interned[i]) : NULL;
		added = f[i];
	}
	added = added && batch_add(b, &(Message){f[0], f[1], f[2], f[3], f[4], Py_None, NULL, f[5]}, worker);
	for (int i = 0; i < FIELDS; i++) Py_XDECREF(f[i]);
	return added;
}

bool batch_add_all(Batch *b, PyObject *messages, PyObject *worker) {
	PyObject *iterator = PyObject_GetIter(messages);
	if (!iterator) return refuse_type("a batch is a list of Message", messages);
	PyObject *all = PySequence_Tuple(iterator);
	Py_DECREF(iterator);
	if (!all) return false;
	Py_ssize_t count = Py_SIZE(all);
	bool added = (count && count <= MAX_PASSES) ||
		     refuse("a batch has %zd passes; it must have from 1 to %d", count, MAX_PASSES);
	for (Py_ssize_t i = 0; added && i < count; i++)
		added = add_message(b, PyTuple_GetItem(all, i), worker) || (count > 1 && prefix_error("pass %zd", i));
	Py_DECREF(all);
	return added;
}

bool batch_begin(Batch *b, PyObject *stream) {
	*b = (Batch){.gpu = HOST, .routes = PyList_New(0)};
	return b->routes && inspection_begin(&b->inspection, stream);
}

void batch_end(Batch *b) {
	inspection_end(&b->inspection);
	CLEAR(b->passes);
	CLEAR(b->sizes);
	CLEAR(b->tables);
	CLEAR(b->host);
	CLEAR(b->device);
	drop_later(b->routes);
	drop_later(b->first_on_gpu);
	b->routes = b->first_on_gpu = NULL;
}

static bool add_wanted(void *draft, PyObject *name, PyObject *wanted) {
	Draft *d = draft;
	if (!add_name(d, name, -1)) return false;
	PyObject *pair = PySequence_Check(wanted) ? PySequence_Tuple(wanted) : NULL, *shape = NULL;
	if (pair && Py_SIZE(pair) == 2) {
		PyObject *given = PyTuple_GetItem(pair, 0);
		bool is_integer = PyObject_Length(given) < 0;
		PyErr_Clear();
		shape = is_integer ? PyTuple_Pack(1, given) : Py_NewRef(given);
	} else {
		refuse("%R is not a pair of a shape and a dtype", wanted);
	}
	bool read = shape && read_spec(PyTuple_GetItem(pair, 1), shape, &d->tensor);
	if (read) put_spec(&d->specs, &d->tensor.spec, 0);
	Py_XDECREF(pair);
	Py_XDECREF(shape);
	return read || prefix_error("tensor %R", name);
}

Table *describe_reservation(PyObject *tensors) {
	Draft d;
	draft_init(&d, NULL);
	Table *table = NULL;
	if (each_item("the tensors must be a mapping from names", tensors, add_wanted, &d))
		table = table_decode((Blob){d.names.at, d.names.count}, (Blob){d.specs.at, d.specs.count});
	draft_free(&d);
	return table;
}
