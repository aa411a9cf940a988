// A connection's background thread.
//
// It must not wake for the answers that callers read themselves, and callers must not pay
// a system call to tell it so. So while they are at work it asks for no wake-up, and
// looks at each tick, without the GIL, whether they still are.

#include "connection.h"

#include <poll.h>
#include <sys/eventfd.h>

// sleep_once reports whether something has come.
static bool sleep_once(Connection *c) {
	bool led = c->led, quiet = c->pumps == c->pumps_seen;
	bool reads = !led && (quiet || c->unattended);
	c->pumps_seen = c->pumps;
	int64_t until = quiet || reads ? NEVER : after(TICK);
	c->background_reads = reads;
	c->background_until = until;
	if (!led) c->background_until = MAX(until = MIN(until, c->due), 1);
	// Whoever changed one of these before the stores above has not rung.
	if (c->notified || led != c->led || (!led && !reads && c->unattended)) return false;

	if (reads && c->reading && !rings_must_wake(&c->rings)) return true;

	// A caller that never waits does not look at the socket, so this thread always watches for its end.
	short events = reads ? socket_events(c) : !led && c->reading ? POLLRDHUP : 0;
	struct pollfd fds[] = {{events ? c->socket : -1, events, 0}, {c->bell, POLLIN, 0}};
	struct timespec span = span_until(until);
	ppoll(fds, 2, until == NEVER ? NULL : &span, NULL);
	if (fds[1].revents) eventfd_read(c->bell, &(eventfd_t){0});
	if (fds[0].revents & ~POLLOUT) c->socket_ready = true;
	return fds[0].revents;
}

static void await_work(Connection *c) {
	for (bool has_work = false; !has_work;) {
		bool ours = sleep_once(c) && (c->unattended || c->pumps == c->pumps_seen || !c->background_reads);
		has_work = c->notified || (!c->led && (ours || now() >= c->due));
	}
	c->background_until = 0;
}

static void run_callbacks(Connection *c) {
	// Others may join the list while one runs.
	for (size_t i = 0; i < c->callbacks.count; i++) {
		PyObject *callback = c->callbacks.at[i];
		c->callbacks.at[i] = NULL;
		PyObject *result = PyObject_CallNoArgs(callback);
		if (!result) PyErr_WriteUnraisable(callback);
		Py_XDECREF(result);
		Py_DECREF(callback);
	}
	c->callbacks.count = 0;
}

static bool is_over(Connection *c) {
	return c->failure && !linked(&c->holds) && !linked(&c->markers) && !linked(&c->copying) && !c->busy &&
	       !c->blocked && !c->led && !c->callbacks.count;
}

// serve returns True when the worker has gone, for the caller to move the holds that it can
// and call again, and False when the connection is over.
PyObject *serve(Connection *c, PyObject *unused) {
	c->background = pthread_self();
	c->has_background = true;
	for (;;) {
		c->notified = false;
		pump(c);
		run_callbacks(c);
		drop_pending();
		if (c->lost) {
			c->lost = false;
			return Py_NewRef(Py_True);
		}
		if (is_over(c)) break;
		Py_BEGIN_ALLOW_THREADS
		await_work(c);
		Py_END_ALLOW_THREADS
	}
	c->has_background = false;
	close_files(c);
	return Py_NewRef(Py_False);
}
