// Holds, which last for as long as something in this process may touch their bytes.

#include "connection.h"

static PyTypeObject *anchor_type;

static bool place_all(Hold *h, const Source *source, const Table *table, Blob places, bool writable) {
	Placer p;
	if (!placer_begin(&p, places, table->count)) return false;
	for (size_t i = 0; i < table->count; i++) {
		uint64_t size = table->specs[i].size;
		placer_next(&p, size, table_is_joined(table, i));
		Mapping *m = size ? source_locate(source, p.segment, writable, p.offset, size) : NULL;
		if (size && !m) return false;
		h->places[i] = (Place){m, m ? m->at + p.offset : NULL, size, 1, true};
	}
	return true;
}

// A run of places in one mapping takes its references at once: each change is an atomic operation.
static void retain_mappings(Hold *h) {
	for (size_t first = 0, i = 1; i <= h->count; i++) {
		Mapping *m = h->places[first].mapping;
		if (i < h->count && h->places[i].mapping == m) continue;
		if (m) m->references += i - first;
		first = i;
	}
}

Hold *hold_new(Connection *c, Source *source, const Table *table, Blob places, bool writable) {
	Hold *h = zeroed(sizeof *h + table->count * sizeof(Place));
	if (!place_all(h, source, table, places, writable)) {
		free(h);
		return NULL;
	}
	h->connection = (Connection *)Py_NewRef((PyObject *)c);
	h->source = source;
	source->references++;
	h->count = table->count;
	h->live = h->count + 1;
	h->owned = h->offered = true;
	h->writable = writable;
	retain_mappings(h);
	node_init(&h->dirty);
	link_before(&c->holds, &h->link);
	return h;
}

static void give_up_use(Hold *h, size_t position) {
	Place *place = &h->places[position];
	if (--place->users) return;
	mapping_release(place->mapping);
	place->mapping = NULL;
	h->live--;
	PUSH(h->freed, position);
}

void hold_withdraw(Hold *h, size_t position) {
	if (!h->places[position].offered) return;
	h->places[position].offered = false;
	give_up_use(h, position);
}

static void post_release(Hold *h, const uint32_t *positions, size_t count) {
	Connection *c = h->connection;
	size_t start = frame_begin(c, RELEASE, 2);
	put_uint(&c->out, h->delivery);
	put_array(&c->out, count);
	for (size_t i = 0; i < count; i++) put_uint(&c->out, positions[i]);
	frame_end(c, start);
}

static void forget_source(Hold *h) {
	source_release(h->source);
	h->source = NULL;
}

// A reservation that was not sent is given back whole, once nothing can write to it.
void hold_settle(Hold *h) {
	Connection *c = h->connection;
	if (!h->live && h->source) {
		if (h->unsent) post(c, ABORT, "u", h->unsent);
		post_release(h, NULL, 0);
		forget_source(h);
	} else if (h->live && h->freed.count && !h->unsent) {
		post_release(h, h->freed.at, h->freed.count);
	}
	CLEAR(h->freed);
	unlink_node(&h->dirty);
	if (!h->live && !h->undecided) {
		unlink_node(&h->link);
		if (c->failure) notify_background(c);
	}
	if (!h->live && !h->undecided && !h->owned) {
		drop_later((PyObject *)c);
		free(h);
	}
}

static void post_verdict(Hold *h, int verdict, bool release, PyObject *reason) {
	Connection *c = h->connection;
	Py_ssize_t size = 0;
	const char *text = reason ? PyUnicode_AsUTF8AndSize(reason, &size) : "";
	size_t start = frame_begin(c, END, 4);
	put_uint(&c->out, h->delivery);
	put_uint(&c->out, verdict);
	put_bool(&c->out, release);
	put_text(&c->out, text, size);
	frame_end(c, start);
	h->undecided = false;
}

void hold_decide(Hold *h, int verdict, PyObject *reason) {
	if (h->undecided) post_verdict(h, verdict, false, reason);
	hold_settle(h);
}

void hold_close(Hold *h, int verdict) {
	if (h->offered) {
		for (size_t i = 0; i < h->count; i++) hold_withdraw(h, i);
		h->offered = false;
		h->live--;
	}
	if (h->undecided && verdict) {
		bool release = !h->live && h->source;
		post_verdict(h, verdict, release, NULL);
		if (release) forget_source(h);
	}
	hold_settle(h);
}

void hold_disown(Hold *h) {
	h->owned = false;
	hold_settle(h);
}

bool hold_is_untouched(const Hold *h) {
	return h->one_of_many && !h->touched;
}

void holds_return(Connection *c) {
	if (!c->returning) return;
	c->returning = false;
	EACH(Hold, h, &c->holds, link)
		if (h->returning) hold_decide(h, REQUEUE, NULL);
}

PyObject *hold_move(Hold *h, Connection *to) {
	size_t released = 0;
	for (size_t i = 0; i < h->count; i++) released += !h->places[i].users;
	if (released == h->count) return NONE; // the owner has forgotten it

	Inbox *call = inbox_new(to, h->delivery, true);
	if (!call) return NULL;
	size_t start = frame_begin(to, ADOPT, 6);
	uint64_t fields[] = {h->delivery, h->source->generation, h->source->id, h->shipment, h->delivery};
	for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) put_uint(&to->out, fields[i]);
	put_array(&to->out, released);
	for (size_t i = 0; i < h->count; i++)
		if (!h->places[i].users) put_uint(&to->out, i);
	frame_end(to, start);

	CLEAR(h->freed);
	unlink_node(&h->dirty);
	unlink_node(&h->link);
	link_before(&to->holds, &h->link);
	drop_later((PyObject *)h->connection);
	h->connection = (Connection *)Py_NewRef((PyObject *)to);
	return (PyObject *)call;
}

Anchor *anchor_new(Hold *h, size_t position) {
	Anchor *a = PyObject_New(Anchor, anchor_type);
	if (!a) return NULL;
	a->hold = h;
	a->position = position;
	a->private = NULL;
	h->places[position].users++;
	return a;
}

static void anchor_free(Anchor *a) {
	Hold *h = a->hold;
	Connection *c = h->connection;
	if (a->private) unmap_private(a->private, a->private_size);
	give_up_use(h, a->position);
	PyObject_Free(a);
	Py_DECREF(anchor_type);
	if (!h->live || c->inherited) {
		hold_settle(h);
		flush(c);
		drop_pending();
	} else if (h->freed.count && !linked(&h->dirty)) {
		// Views tend to die together, so others may join this one.
		link_before(&c->dirty, &h->dirty);
		schedule(c, after(TICK));
	}
}

bool add_anchor_type(PyObject *module) {
	static PyType_Slot slots[] = {{Py_tp_dealloc, anchor_free}, {0}};
	static PyType_Spec spec = {"tensorferry._native.Anchor", sizeof(Anchor), 0, INTERNAL_TYPE, slots};
	anchor_type = add_type(module, &spec, NULL);
	return anchor_type;
}
