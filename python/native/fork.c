// What a forked child inherits.
//
// A child must not keep its parent's socket, which would hide the parent's death, nor speak on
// it. So the parent hands the worker one end of a new socket, and the worker holds the same
// tensors for the child, which releases them on the other end.
//
// A child must not write where the worker knows of no writer. So it gets a copy of what lies in
// reservations, as it does of all private memory.

#include "gpu.h"
#include "send.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

// Only a fork that Python has announced is made with the GIL, and runs Python afterwards.
static _Thread_local bool announced;

static bool is_shared(const Hold *h) {
	return h->live && !h->unsent;
}

// keep_for_good is for a process that has no descriptor left for a socket.
static void keep_for_good(Connection *c) {
	EACH(Hold, h, &c->holds, link) {
		for (size_t i = 0; is_shared(h) && i < h->count; i++) h->places[i].users += !!h->places[i].users;
	}
}

static void share_holds(Connection *c) {
	EACH(Hold, h, &c->dirty, dirty) hold_settle(h);
	uint64_t last = 0;
	EACH(Hold, h, &c->holds, link)
		if (is_shared(h)) last = MAX(last, h->delivery);
	int ends[2];
	if (!last || c->socket < 0) return;
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends)) return keep_for_good(c);
	size_t start = frame_begin(c, FORK, 1);
	put_uint(&c->out, last);
	frame_end_with_file(c, start, ends[0]);
	flush(c);
	c->childs_socket = ends[1];
}

static VECTOR(Mapping *) copied;

static void copy_place(const Place *place) {
	Mapping *m = place->mapping;
	if (!m || !m->writable || m->forks != forks) return;
	if (!m->copy) {
		void *at = mmap(NULL, m->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
		if (at == MAP_FAILED) return;
		m->copy = at;
		PUSH(copied, m);
	}
	memcpy(m->copy + (place->at - m->at), place->at, place->size);
}

static void prepare(void) {
	if (!announced) return;
	EACH(Connection, c, &connections, all) {
		share_holds(c);
		EACH(Hold, h, &c->holds, link) {
			for (size_t i = 0; h->writable && i < h->count; i++) copy_place(&h->places[i]);
		}
	}
}

static void resume_parent(void) {
	if (!announced) return;
	EACH(Connection, c, &connections, all) close_file(&c->childs_socket);
	for (size_t i = 0; i < copied.count; i++) {
		munmap(copied.at[i]->copy, copied.at[i]->size);
		copied.at[i]->copy = NULL;
	}
	CLEAR(copied);
}

// It runs before anything else can map memory where the parent's writable segments were.
static void resume_child(void) {
	if (!announced) return;
	for (size_t i = 0; i < copied.count; i++) {
		Mapping *m = copied.at[i];
		m->writable = mremap(m->copy, m->size, m->size, MREMAP_MAYMOVE | MREMAP_FIXED, m->at) == MAP_FAILED;
		m->copy = NULL;
	}
	CLEAR(copied);
}

PyObject *before_fork(PyObject *module, PyObject *unused) {
	static bool registered;
	if (!registered) registered = !pthread_atfork(prepare, resume_parent, resume_child);
	announced = true;
	return NONE;
}

PyObject *after_fork_in_parent(PyObject *module, PyObject *unused) {
	announced = false;
	drop_pending();
	return NONE;
}

// The threads that waited or copied are not in the child.
static void inherit(Connection *c) {
	// If the worker has not been told of the child yet, only the parent's socket keeps the bytes.
	if (c->parents_socket < 0 && (c->childs_socket < 0 || c->blocked)) {
		c->parents_socket = c->socket;
		c->socket = -1;
	}
	int parents = c->parents_socket;
	c->parents_socket = -1;
	close_files(c);
	c->led = c->has_background = c->leasing = false;
	node_init(&c->waiters);
	node_init(&c->markers);
	EACH(Send, s, &c->copying, copying) send_after_fork(s);
	if (!c->failure) end_connection(c, new_failure("closed", "this belongs to the process that forked"));
	c->exiting = false;
	flush(c);

	c->inherited = true;
	c->parents_socket = parents;
	c->socket = c->childs_socket;
	c->childs_socket = -1;
	flush(c);
}

void close_if_spent(Connection *c) {
	EACH(Hold, h, &c->holds, link)
		if (is_shared(h)) return;
	close_files(c);
}

PyObject *after_fork_in_child(PyObject *module, PyObject *unused) {
	int collects = PyGC_Disable();
	announced = false;
	forks++;
	copy_pool_after_fork();
	gpus_after_fork();
	EACH(Connection, c, &connections, all) inherit(c);
	forget_unasked_failures();
	if (collects) PyGC_Enable();
	drop_pending();
	return NONE;
}
