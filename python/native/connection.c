// A connection's life, from its socket to its end.

#include "gpu.h"
#include "send.h"

#include <structmember.h>
#include <sys/socket.h>
#include <unistd.h>

PyTypeObject *connection_type;

Node connections = {&connections, &connections};

// A Connection takes a socket's path, the worker's name, and the classes Pass and Reservation.
static PyObject *connection_new(PyTypeObject *type, PyObject *arguments, PyObject *options) {
	const char *path;
	PyObject *worker, *pass_type, *reservation_type;
	if (!PyArg_ParseTuple(arguments, "yUOO", &path, &worker, &pass_type, &reservation_type)) return NULL;
	Connection *c = (Connection *)PyType_GenericAlloc(type, 0);
	if (!c) return NULL;
	c->worker = Py_NewRef(worker);
	c->pass_type = Py_NewRef(pass_type);
	c->reservation_type = Py_NewRef(reservation_type);
	c->socket = c->childs_socket = c->parents_socket = c->bell = c->leader_bell = -1;
	c->due = c->next_deadline = NEVER;
	Node *lists[] = {&c->requests, &c->holds, &c->dirty, &c->copying, &c->markers, &c->waiters};
	for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) node_init(lists[i]);
	link_before(&connections, &c->all);
	PUSH(c->sources, source_new(0, worker, 0, -1));
	if ((c->gpu = PyUnicode_FromString("")) && (c->notes = PySet_New(NULL)) && socket_open(c, path))
		return (PyObject *)c;
	Py_DECREF(c);
	return NULL;
}

void close_file(int *fd) {
	if (*fd >= 0) close(*fd);
	*fd = -1;
}

void close_files(Connection *c) {
	c->reading = false;
	rings_close(&c->rings);
	close_file(&c->socket);
	close_file(&c->parents_socket);
	close_file(&c->bell);
	close_file(&c->leader_bell);
	for (size_t i = 0; i < c->files.count; i++) close_file(&c->files.at[i]);
	CLEAR(c->files);
	for (size_t i = 0; i < c->files_out.count; i++) close_file(&c->files_out.at[i]);
	CLEAR(c->files_out);
	CLEAR(c->in);
}

static void forget_sources(Connection *c) {
	for (size_t i = 0; i < c->sources.count; i++) {
		source_forget(c->sources.at[i]);
		source_release(c->sources.at[i]);
	}
	CLEAR(c->sources);
}

static void connection_free(Connection *c) {
	unlink_node(&c->all);
	close_files(c);
	forget_sources(c);
	c->leasing = false;
	leases_give_back(c);
	CLEAR(c->leases);
	forget_tables(c);
	CLEAR(c->out);
	CLEAR(c->buckets);
	for (size_t i = 0; i < c->callbacks.count; i++) drop_later(c->callbacks.at[i]);
	CLEAR(c->callbacks);
	PyObject *objects[] = {c->worker, c->gpu, c->pass_type, c->reservation_type, c->failure, c->notes};
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) drop_later(objects[i]);
	free_object(c);
	drop_pending();
}

bool check_open(Connection *c) {
	return !c->failure || raise_failure(c->failure, NULL);
}

// Ending fails all that waits, and lets go of all but the holds.
void end_connection(Connection *c, PyObject *failure) {
	c->failure = failure;
	while (linked(&c->requests)) {
		Request *r = OWNER(c->requests.next, Request, pending);
		request_forget(r);
		r->kind->fail(r, failure);
	}
	EACH(Hold, h, &c->holds, link) {
		h->undecided = false;
		hold_settle(h);
	}
	if (c->leases.count) leases_give_back(c);
	imports_close(c);
	forget_sources(c);
	flush(c);
	wake_ready(c);
	notify_background(c);
}

void shut(Connection *c, PyObject *failure) {
	if (c->failure) {
		Py_DECREF(failure);
		return;
	}
	post(c, LEAVE, "");
	end_connection(c, failure);
}

static PyObject *closed(Connection *c) {
	return new_failure("closed", "the client of worker %R is closed", c->worker);
}

static bool has_no_lingering_send(void *c) {
	return !((Connection *)c)->lingering;
}

static bool has_written_all(void *c) {
	return !((Connection *)c)->blocked || ((Connection *)c)->exiting;
}

static void decide_open_passes(Connection *c, PyObject *failed) {
	holds_return(c);
	bool open = false;
	EACH(Hold, h, &c->holds, link) {
		if (hold_is_untouched(h))
			hold_decide(h, REQUEUE, NULL);
		else
			open |= h->undecided;
	}
	if (open && failed == Py_None && !c->exiting) hold_back_until_exit(c);
	EACH(Hold, h, &c->holds, link) hold_decide(h, failed == Py_True ? ABANDON : FINISH, NULL);
}

// close_connection takes whether the program has failed, or None if its exit status will say,
// and how long to wait for sends that do not block to be accepted.
static PyObject *close_connection(Connection *c, PyObject *const *a, Py_ssize_t count) {
	int64_t linger;
	if (!expect_arguments(count, 2) || !read_seconds("the timeout", a[1], &linger)) return NULL;
	bool waits = linger && !in_callback(c);
	int waited = waits ? await_until(c, has_no_lingering_send, c, after(linger)) : 0;
	PyObject *type, *error, *traceback;
	PyErr_Fetch(&type, &error, &traceback);
	decide_open_passes(c, a[0]);
	shut(c, closed(c));
	PyErr_Restore(type, error, traceback);
	drop_pending();
	if (waits && waited >= 0) waited = await_until(c, has_written_all, c, after(GRACE));
	return waited < 0 ? NULL : NONE;
}

static PyObject *has_open_passes(Connection *c, PyObject *unused) {
	EACH(Hold, h, &c->holds, link)
		if (h->undecided && !hold_is_untouched(h)) return Py_NewRef(Py_True);
	return Py_NewRef(Py_False);
}

// abandon takes any object, and puts it back if it is an open pass of this connection.
static PyObject *abandon(Connection *c, PyObject *object) {
	Hold *h = PyObject_TypeCheck(object, views_type) ? ((Views *)object)->hold : NULL;
	if (h && h->connection == c && !hold_is_untouched(h)) hold_decide(h, ABANDON, NULL);
	return NONE;
}

static bool keeps_no_gpu_tensor(void *connection) {
	Connection *c = connection;
	EACH(Send, s, &c->copying, copying)
		if (s->export && export_keeps_sources(s->export)) return false;
	return !linked(&c->markers);
}

static PyObject *await_gpu(Connection *c, PyObject *timeout) {
	int64_t span;
	int ended = read_seconds("the timeout", timeout, &span) ? await_until(c, keeps_no_gpu_tensor, c, after(span)) : -1;
	return ended < 0 ? NULL : PyBool_FromLong(ended);
}

// retire ends a connection that serves only the releases of adopted holds.
static PyObject *retire(Connection *c, PyObject *unused) {
	if (!c->failure) end_connection(c, closed(c));
	drop_pending();
	return NONE;
}

// hang_up ends a connection that has no background thread.
static PyObject *hang_up(Connection *c, PyObject *unused) {
	if (!c->failure) end_connection(c, closed(c));
	if (c->led)
		shutdown(c->socket, SHUT_RDWR);
	else
		close_files(c);
	drop_pending();
	return NONE;
}

void note(Connection *c, const char *format, ...) {
	va_list arguments;
	va_start(arguments, format);
	PyObject *text = PyUnicode_FromFormatV(format, arguments);
	va_end(arguments);
	check_alloc(text);
	if (!PySet_Contains(c->notes, text) && !PySet_Add(c->notes, text)) {
		Py_ssize_t size;
		const char *encoded = PyUnicode_AsUTF8AndSize(text, &size);
		size_t start = frame_begin(c, NOTE, 1);
		put_text(&c->out, encoded, size);
		frame_end(c, start);
		flush(c);
	}
	Py_DECREF(text);
}

static PyObject *post_frame(Connection *c, PyObject *const *fields, Py_ssize_t count) {
	if (!post_objects(c, fields, count)) return NULL;
	flush(c);
	return NONE;
}

static PyObject *may_wait(Connection *c, PyObject *unused) {
	return check_may_wait(c) ? NONE : NULL;
}

static PyObject *next_id(Connection *c, PyObject *unused) {
	return PyLong_FromUnsignedLongLong(++c->last_id);
}

static PyObject *open_inbox(Connection *c, PyObject *unused) {
	return check_open(c) ? (PyObject *)inbox_new(c, ++c->last_id, false) : NULL;
}

static PyObject *open_greeting(Connection *c, PyObject *unused) {
	return (PyObject *)inbox_new(c, 0, false);
}

// orphans returns the names of the peers, by id, whose bytes are held through this worker.
static PyObject *orphans(Connection *c, PyObject *unused) {
	PyObject *names = PyDict_New();
	EACH(Hold, h, &c->holds, link) {
		if (!names || !h->source || h->source->pipe < 0) continue;
		PyObject *id = PyLong_FromUnsignedLongLong(h->source->id);
		if (!id || PyDict_SetItem(names, id, h->source->name)) Py_CLEAR(names);
		Py_XDECREF(id);
	}
	return names;
}

// adopt takes a connection that has ended and a source's id there, and moves that source's
// holds here. It returns the calls that the worker will answer.
static PyObject *adopt(Connection *c, PyObject *arguments) {
	Connection *from;
	unsigned long long id;
	if (!PyArg_ParseTuple(arguments, "O!K", connection_type, &from, &id)) return NULL;
	PyObject *calls = PyList_New(0);
	EACH(Hold, h, &from->holds, link) {
		if (!calls || !h->source || h->source->id != id) continue;
		PyObject *call = hold_move(h, c);
		check_alloc(call && (call == Py_None || !PyList_Append(calls, call)));
		Py_DECREF(call);
	}
	flush(c);
	drop_pending();
	return calls;
}

static PyObject *close_pipes(Connection *c, PyObject *source_id) {
	uint64_t id = PyLong_AsUnsignedLongLongMask(source_id);
	EACH(Hold, h, &c->holds, link)
		if (h->source && h->source->id == id) source_close_pipe(h->source);
	return PyErr_Occurred() ? NULL : NONE;
}

static PyObject *has_ended(Connection *c, void *unused) {
	return PyBool_FromLong(c->failure != NULL);
}

bool add_connection_type(PyObject *module) {
	static PyMethodDef methods[] = {
		METHOD("send", connection_send, METH_FASTCALL),
		METHOD("send_batch", connection_send_batch, METH_FASTCALL),
		METHOD("call", connection_call, METH_FASTCALL),
		METHOD("reserve", connection_reserve, METH_FASTCALL),
		METHOD("post", post_frame, METH_FASTCALL),
		METHOD("check_may_wait", may_wait, METH_NOARGS),
		METHOD("next_id", next_id, METH_NOARGS),
		METHOD("inbox", open_inbox, METH_NOARGS),
		METHOD("greeting", open_greeting, METH_NOARGS),
		METHOD("serve", serve, METH_NOARGS),
		METHOD("close", close_connection, METH_FASTCALL),
		METHOD("has_open_passes", has_open_passes, METH_NOARGS),
		METHOD("abandon", abandon, METH_O),
		METHOD("await_gpu", await_gpu, METH_O),
		METHOD("retire", retire, METH_NOARGS),
		METHOD("hang_up", hang_up, METH_NOARGS),
		METHOD("orphans", orphans, METH_NOARGS),
		METHOD("adopt", adopt, METH_VARARGS),
		METHOD("close_pipes", close_pipes, METH_O),
		{0},
	};
	static PyMemberDef members[] = {
		{"worker", T_OBJECT, offsetof(Connection, worker), READONLY, NULL},
		{"gpu", T_OBJECT, offsetof(Connection, gpu), 0, NULL},
		{"slow_after", T_DOUBLE, offsetof(Connection, slow_after), 0, NULL},
		{0},
	};
	static PyGetSetDef fields[] = {{"ended", (getter)has_ended, NULL, NULL, NULL}, {0}};
	static PyType_Slot slots[] = {
		{Py_tp_new, connection_new}, {Py_tp_dealloc, connection_free}, {Py_tp_methods, methods},
		{Py_tp_members, members},    {Py_tp_getset, fields},	       {0},
	};
	static PyType_Spec spec = {"tensorferry._native.Connection", sizeof(Connection), 0, Py_TPFLAGS_DEFAULT, slots};
	connection_type = add_type(module, &spec, NULL);
	return connection_type;
}
