// Requests other than sends, and the answers that await their caller.

#include "connection.h"
#include "describe.h"

PyTypeObject *inbox_type;

// Cancelling spoils even a reservation that was granted, so the worker gets this long to answer.
#define LEAST_RESERVE_TIMEOUT (100 * MILLISECOND)

// An item of this kind has the failure that stands in for the worker's answers.
enum { NO_ANSWER = 0 };

static bool has_item(void *inbox) {
	return ((Inbox *)inbox)->taken < ((Inbox *)inbox)->items.count;
}

static PyObject *pop(Inbox *in) {
	PyObject *item = in->items.at[in->taken++];
	if (in->taken > in->items.count / 2) {
		in->items.count -= in->taken;
		memmove(in->items.at, in->items.at + in->taken, in->items.count * sizeof item);
		in->taken = 0;
	}
	return item;
}

static void end_watch(Inbox *in, size_t index, bool call) {
	Connection *c = in->request.connection;
	PyObject *watcher = in->watchers.at[index];
	in->watchers.at[index] = in->watchers.at[--in->watchers.count];
	count_unattended(c, -1);
	if (call)
		call_soon(c, watcher);
	else
		drop_later(watcher);
}

void inbox_put(Inbox *in, PyObject *item) {
	check_alloc(item);
	PUSH(in->items, item);
	while (in->watchers.count) end_watch(in, 0, true);
}

static void fail(Request *r, PyObject *failure) {
	((Inbox *)r)->abandons = false;
	inbox_put((Inbox *)r, Py_BuildValue("(iO)", NO_ANSWER, failure));
}

static bool answer(Request *r, PyObject *frame, uint64_t kind) {
	Inbox *in = (Inbox *)r;
	if (!in->is_call) {
		inbox_put(in, Py_NewRef(frame));
		return true;
	}
	if (kind == REPLY || kind == PROGRESS) {
		PyObject *failure = failure_field(frame, kind == REPLY ? 2 : 3);
		if (PyErr_Occurred()) return false;
		request_forget(r);
		if (failure && in->table) post(r->connection, ABORT, "u", r->id);
		if (failure)
			fail(r, failure);
		else
			inbox_put(in, Py_NewRef(frame));
	} else if (kind == DELIVER || (kind == RESERVED && in->table && !r->cause)) { // else the failure follows
		PyObject *item = kind == DELIVER ? Py_NewRef(frame) : space_new(r->connection, in->table, frame);
		if (!item) return false;
		request_forget(r);
		inbox_put(in, item);
	}
	return true;
}

// abandon withdraws a call. The worker takes back whatever it has answered with before
// it reads a later request, so no pass is lost or overtaken.
static void abandon(Inbox *in) {
	Request *r = &in->request;
	if (in->abandons) {
		post(r->connection, CANCEL, "ubb", r->id, false, true);
		if (in->table && linked(&r->pending)) post(r->connection, ABORT, "u", r->id);
	}
	in->abandons = false;
	request_forget(r);
	while (has_item(in)) drop_later(pop(in));
}

// expire cancels, but waits a little: an answer may be on its way, or say what was lacking.
static void expire(Request *r) {
	if (!r->cause) {
		r->cause = timed_out(((Inbox *)r)->timeout);
		post(r->connection, CANCEL, "u", r->id);
		request_set_deadline(r, after(GRACE));
		return;
	}
	PyObject *failure = unanswered(r->connection);
	abandon((Inbox *)r);
	fail(r, failure);
	Py_DECREF(failure);
}

Inbox *inbox_new(Connection *c, uint64_t id, bool is_call) {
	static const RequestKind kind = {answer, fail, expire};
	Inbox *in = (Inbox *)PyType_GenericAlloc(inbox_type, 0);
	if (!in) return NULL;
	request_init(&in->request, &kind, c);
	in->is_call = is_call;
	if (c->failure)
		fail(&in->request, c->failure);
	else
		request_register(&in->request, id);
	return in;
}

PyObject *inbox_failure(Inbox *call) {
	PyObject *item = has_item(call) ? call->items.at[call->taken] : Py_None;
	return PyTuple_CheckExact(item) && uint_field(item, 0) == NO_ANSWER ? PyTuple_GetItem(item, 1) : NULL;
}

void inbox_discard(Inbox *call) {
	if (!call) return;
	request_forget(&call->request);
	drop_later((PyObject *)call);
}

static void end_all(Inbox *in) {
	abandon(in);
	while (in->watchers.count) end_watch(in, 0, false);
	flush(in->request.connection);
}

static void inbox_free(Inbox *in) {
	end_all(in);
	CLEAR(in->items);
	CLEAR(in->watchers);
	table_release(in->table);
	request_free(&in->request);
}

static PyObject *begin_call(Inbox *in, int64_t timeout) {
	in->abandons = true;
	in->timeout = timeout;
	flush(in->request.connection);
	request_set_deadline(&in->request, after(timeout));
	return (PyObject *)in;
}

// connection_call takes a timeout, a frame's kind, and its fields after the id.
PyObject *connection_call(Connection *c, PyObject *const *a, Py_ssize_t count) {
	enum { MAX_FIELDS = 16 };
	int64_t timeout;
	if (!expect_arguments(count, MIN(MAX(count, 2), MAX_FIELDS)) || !read_seconds("the timeout", a[0], &timeout) ||
	    !check_open(c))
		return NULL;
	holds_return(c);
	Inbox *in = inbox_new(c, ++c->last_id, true);
	PyObject *fields[MAX_FIELDS] = {a[1], in ? PyLong_FromUnsignedLongLong(in->request.id) : NULL};
	memcpy(fields + 2, a + 2, (count - 2) * sizeof *a);
	bool posted = fields[1] && post_objects(c, fields, count);
	Py_XDECREF(fields[1]);
	if (!posted) {
		Py_XDECREF((PyObject *)in);
		return NULL;
	}
	in->from_channel = PyLong_AsLong(a[1]) == RECV;
	return begin_call(in, timeout);
}

// connection_reserve takes a timeout, and a mapping from names to (shape, dtype).
PyObject *connection_reserve(Connection *c, PyObject *const *a, Py_ssize_t count) {
	int64_t timeout;
	if (!expect_arguments(count, 2) || !read_seconds("the timeout", a[0], &timeout)) return NULL;
	Table *table = describe_reservation(a[1]);
	Inbox *in = table && check_open(c) ? inbox_new(c, ++c->last_id, true) : NULL;
	if (!in) {
		table_release(table);
		return NULL;
	}
	in->table = table;
	size_t start = frame_begin(c, RESERVE, 3);
	put_uint(&c->out, in->request.id);
	put_blob(&c->out, table->encoded_names.at, table->encoded_names.count);
	put_blob(&c->out, table->encoded_specs.at, table->encoded_specs.count);
	frame_end(c, start);
	request_watch(&in->request);
	return begin_call(in, MAX(timeout, LEAST_RESERVE_TIMEOUT));
}

// await_answer returns a call's answer, which the inbox still has.
static PyObject *await_answer(Inbox *in) {
	Request *r = &in->request;
	if (!has_item(in) && !linked(&r->pending)) {
		PyErr_SetString(py.ClosedError, "the call has been withdrawn");
		return NULL;
	}
	if (await_until(r->connection, has_item, in, NEVER) < 0) {
		end_all(in);
		drop_pending();
		return NULL;
	}
	PyObject *failure = inbox_failure(in);
	return failure ? raise_failure(failure, r->cause) : in->items.at[in->taken];
}

static PyObject *take_answer(Inbox *in) {
	in->abandons = false;
	return pop(in);
}

static PyObject *reply(Inbox *in, PyObject *unused) {
	return await_answer(in) ? take_answer(in) : NULL;
}

static PyObject *reservation(Inbox *in, PyObject *client) {
	PyObject *answer = await_answer(in);
	if (!answer || !(PyObject_TypeCheck(answer, views_type) || malformed("it is no reservation"))) return NULL;
	((Views *)answer)->client = Py_NewRef(client);
	return take_answer(in);
}

// hand_over gives the passes to the caller. Only from now on can they be finished: until
// then, dropping the call or closing the client puts them back.
static PyObject *hand_over(Inbox *in, PyObject *client, bool many) {
	PyObject *frame = await_answer(in);
	if (!frame) return NULL;
	bool delivers = PyTuple_CheckExact(frame) && uint_field(frame, 0) == DELIVER;
	PyObject *passes = delivers ? typed_field(frame, 2, &PyTuple_Type) : NULL;
	bool whole = passes && Py_SIZE(passes) && (many || Py_SIZE(passes) == 1);
	for (Py_ssize_t i = 0; whole && i < Py_SIZE(passes); i++) whole = PyTuple_GetItem(passes, i) != Py_None;
	if (!whole && !malformed("it does not have the passes that were asked for")) return NULL;

	PyObject *result = many ? PySequence_List(passes) : Py_NewRef(PyTuple_GetItem(passes, 0));
	if (result && in->from_channel && !check_open(in->request.connection)) Py_CLEAR(result);
	if (!result) return NULL;
	for (Py_ssize_t i = 0; i < Py_SIZE(passes); i++) {
		Views *v = (Views *)PyTuple_GetItem(passes, i);
		v->client = Py_NewRef(client);
		v->hold->undecided = in->from_channel;
		v->hold->one_of_many = many;
	}
	Py_DECREF(take_answer(in));
	return result;
}

static PyObject *one_pass(Inbox *in, PyObject *client) {
	return hand_over(in, client, false);
}

static PyObject *passes(Inbox *in, PyObject *client) {
	return hand_over(in, client, true);
}

static PyObject *peek(Inbox *in, PyObject *timeout) {
	int64_t span;
	if (!read_seconds("the timeout", timeout, &span)) return NULL;
	int ready = await_until(in->request.connection, has_item, in, after(span));
	return ready < 0 ? NULL : Py_NewRef(ready ? in->items.at[in->taken] : Py_None);
}

static PyObject *get(Inbox *in, PyObject *timeout) {
	PyObject *item = peek(in, timeout);
	if (item && item != Py_None) Py_DECREF(pop(in));
	return item;
}

// A Claim is an item that is on its way to the caller, inside an object made from it. If an
// interrupt drops that object, the item goes back to the front of its inbox.
typedef struct {
	PyObject_HEAD
	Inbox *inbox;
	PyObject *item;
} Claim;

static PyTypeObject *claim_type;

static void claim_free(Claim *claim) {
	Inbox *in = claim->inbox;
	if (claim->item && is_failing() && linked(&in->request.pending)) {
		inbox_put(in, claim->item);
		PyObject **first = in->items.at + in->taken;
		memmove(first + 1, first, (in->items.count - in->taken - 1) * sizeof *first);
		*first = claim->item;
	} else {
		drop_later(claim->item);
	}
	drop_later((PyObject *)in);
	free_object(claim);
	drop_pending();
}

// take_as removes the first item, and returns what a function makes of it and its claim.
static PyObject *take_as(Inbox *in, PyObject *make) {
	if (!has_item(in)) return PyErr_Format(py.ClosedError, "another thread has taken the answer");
	PyObject *item = Py_NewRef(in->items.at[in->taken]);
	Claim *claim = (Claim *)PyType_GenericAlloc(claim_type, 0);
	if (claim) claim->inbox = (Inbox *)Py_NewRef((PyObject *)in);
	PyObject *made = claim ? PyObject_CallFunctionObjArgs(make, item, claim, NULL) : NULL;
	if (made && has_item(in) && in->items.at[in->taken] == item) claim->item = pop(in);
	Py_XDECREF((PyObject *)claim);
	Py_DECREF(item);
	return made;
}

static PyObject *put(Inbox *in, PyObject *item) {
	inbox_put(in, Py_NewRef(item));
	wake_ready(in->request.connection);
	return NONE;
}

static PyObject *watch(Inbox *in, PyObject *callback) {
	if (has_item(in)) return Py_NewRef(Py_False);
	PUSH(in->watchers, Py_NewRef(callback));
	count_unattended(in->request.connection, 1);
	return Py_NewRef(Py_True);
}

static PyObject *unwatch(Inbox *in, PyObject *callback) {
	for (size_t i = in->watchers.count; i--;)
		if (in->watchers.at[i] == callback) end_watch(in, i, false);
	drop_pending();
	return NONE;
}

static PyObject *close_inbox(Inbox *in, PyObject *unused) {
	abandon(in);
	flush(in->request.connection);
	drop_pending();
	return NONE;
}

static PyObject *get_id(Inbox *in, void *unused) {
	return PyLong_FromUnsignedLongLong(in->request.id);
}

bool add_inbox_type(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("reply", reply, METH_NOARGS),
		METHOD("reservation", reservation, METH_O),
		METHOD("one_pass", one_pass, METH_O),
		METHOD("passes", passes, METH_O),
		METHOD("peek", peek, METH_O),
		METHOD("get", get, METH_O),
		METHOD("take_as", take_as, METH_O),
		METHOD("put", put, METH_O),
		METHOD("watch", watch, METH_O),
		METHOD("unwatch", unwatch, METH_O),
		METHOD("close", close_inbox, METH_NOARGS),
		{0},
	};
	static PyGetSetDef fields[] = {{"id", (getter)get_id, NULL, NULL, NULL}, {0}};
	static PyType_Slot slots[] = {{Py_tp_dealloc, inbox_free}, {Py_tp_methods, methods}, {Py_tp_getset, fields}, {0}};
	static PyType_Spec spec = {"tensorferry._native.Inbox", sizeof(Inbox), 0, INTERNAL_TYPE, slots};
	static PyType_Slot claim_slots[] = {{Py_tp_dealloc, claim_free}, {0}};
	static PyType_Spec claim = {"tensorferry._native.Claim", sizeof(Claim), 0, INTERNAL_TYPE, claim_slots};
	return (inbox_type = add_type(module, &spec, NULL)) && (claim_type = add_type(module, &claim, NULL));
}
