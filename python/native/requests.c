// A connection's pending requests, and their deadlines.

#include "connection.h"

void request_init(Request *r, const RequestKind *kind, Connection *c) {
	r->kind = kind;
	r->connection = (Connection *)Py_NewRef((PyObject *)c);
	r->deadline = r->slow_at = NEVER;
	node_init(&r->pending);
}

// Ids are consecutive, so they need no hash.
static Request **bucket_of(Connection *c, uint64_t id) {
	return &c->buckets.at[id % c->buckets.count];
}

static void insert(Connection *c, Request *r) {
	r->next = *bucket_of(c, r->id);
	*bucket_of(c, r->id) = r;
}

static void add_buckets(Connection *c) {
	size_t count = 2 * c->buckets.count + 31;
	CLEAR(c->buckets);
	while (count--) PUSH(c->buckets, NULL);
	EACH(Request, r, &c->requests, pending) insert(c, r);
}

void request_register(Request *r, uint64_t id) {
	Connection *c = r->connection;
	if (++c->request_count > c->buckets.count) add_buckets(c);
	r->id = id;
	insert(c, r);
	link_before(&c->requests, &r->pending);
}

void request_forget(Request *r) {
	if (!linked(&r->pending)) return;
	Connection *c = r->connection;
	Request **at = bucket_of(c, r->id);
	while (*at != r) at = &(*at)->next;
	*at = r->next;
	unlink_node(&r->pending);
	c->request_count--;
}

Request *request_find(Connection *c, uint64_t id) {
	Request *r = c->request_count ? *bucket_of(c, id) : NULL;
	while (r && r->id != id) r = r->next;
	return r;
}

void request_free(Request *r) {
	request_forget(r);
	drop_later(r->cause);
	drop_later((PyObject *)r->connection);
	free_object(r);
	drop_pending();
}

// The connection's next deadline stays when its request ends. Calls with one time-out
// thus wake no thread but once in that time.
void request_set_deadline(Request *r, int64_t deadline) {
	Connection *c = r->connection;
	r->deadline = deadline;
	c->next_deadline = MIN(c->next_deadline, deadline);
	schedule(c, deadline);
}

void request_watch(Request *r) {
	Connection *c = r->connection;
	r->slow_at = after(c->slow_after * SECOND);
	c->next_deadline = MIN(c->next_deadline, r->slow_at);
	schedule(c, r->slow_at);
}

// The callback is a C function, so that this runs no Python.
static PyObject *call_explain(PyObject *arguments, PyObject *unused) {
	return PyObject_CallObject(py.explain_wait, arguments);
}

static void explain_later(Request *r) {
	static PyMethodDef method = METHOD("explain", call_explain, METH_NOARGS);
	r->slow_at = NEVER;
	PyObject *arguments = Py_BuildValue("(OK)", r->connection, (unsigned long long)r->id);
	PyObject *callback = arguments ? PyCFunction_New(&method, arguments) : NULL;
	check_alloc(callback);
	Py_DECREF(arguments);
	call_soon(r->connection, callback);
}

void expire_requests(Connection *c) {
	int64_t start = c->next_deadline == NEVER ? 0 : now();
	if (start >= c->next_deadline) {
		VECTOR(Request *) due = {0};
		int64_t next = NEVER;
		EACH(Request, r, &c->requests, pending) {
			if (r->slow_at <= start) explain_later(r);
			next = MIN(next, r->slow_at);
			if (r->deadline <= start)
				PUSH(due, r);
			else
				next = MIN(next, r->deadline);
		}
		// With many deadlines, looking through them takes at most a tenth of the time.
		c->next_deadline = MAX(next, start + 10 * (now() - start));
		for (size_t i = 0; i < due.count; i++) {
			due.at[i]->deadline = NEVER;
			if (linked(&due.at[i]->pending)) due.at[i]->kind->expire(due.at[i]);
		}
		CLEAR(due);
	}
	schedule(c, c->next_deadline);
}

PyObject *timed_out(int64_t span) {
	char seconds[32];
	snprintf(seconds, sizeof seconds, "%g", (double)span / SECOND);
	return new_failure("timeout", "timed out after %s s", seconds);
}

PyObject *unanswered(Connection *c) {
	return new_failure("cancelled", "worker %R does not answer", c->worker);
}
