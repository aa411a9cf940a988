// How callers wait, and read their own answers meanwhile.

#include "gpu.h"
#include "send.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

// A signal that comes just before a sleep, or to another thread, is seen after this long.
#define LONGEST_SLEEP (100 * MILLISECOND)
// For this long a caller sleeps on the ring alone, and so would not notice that the worker has gone.
#define SHORT_SLEEP (10 * MILLISECOND)

// Polling for an answer that comes late only takes the core from the threads that make it. So
// each late answer counts against polling, and each prompt one half as much for it.
enum { TOO_LATE = 4, MOST_LATE = 8 };

typedef struct {
	Node link;
	bool (*ready)(void *);
	void *argument;
	bool leads;
	_Atomic uint32_t woken; // a futex
} Waiter;

static void ring(int bell) {
	if (bell >= 0) eventfd_write(bell, 1);
}

static void ring_leader(Connection *c) {
	c->leader_rung = true;
	rings_wake(&c->rings);
	ring(c->leader_bell);
}

void renew_wake_up(Connection *c) {
	bool sleeps = c->leader_until || (c->background_reads && c->background_until);
	if (!sleeps || rings_must_wake(&c->rings)) return;
	if (c->leader_until)
		ring_leader(c);
	else
		ring(c->bell);
}

// reschedule_background makes sure that the background thread looks in time, now that no caller leads.
static void reschedule_background(Connection *c) {
	int64_t until = c->background_until;
	if (c->due < until || (until && !c->background_reads && (until == NEVER || c->unattended))) ring(c->bell);
}

void schedule(Connection *c, int64_t when) {
	int64_t due = c->due;
	do {
		if (when >= due) return;
	} while (!atomic_compare_exchange_weak(&c->due, &due, when));
	if (!c->led)
		reschedule_background(c);
	else if (when < c->leader_until)
		ring_leader(c);
}

void count_unattended(Connection *c, int change) {
	if (!atomic_fetch_add(&c->unattended, change) && !c->led) reschedule_background(c);
}

void notify_background(Connection *c) {
	if (!atomic_exchange(&c->notified, true)) ring(c->bell);
}

void call_soon(Connection *c, PyObject *callback) {
	PUSH(c->callbacks, callback);
	notify_background(c);
}

static void wake(Waiter *w) {
	if (!atomic_exchange(&w->woken, 1)) syscall(SYS_futex, &w->woken, FUTEX_WAKE_PRIVATE, 1);
}

void wake_ready(Connection *c) {
	EACH(Waiter, w, &c->waiters, link) {
		if (!w->ready(w->argument)) continue;
		if (!w->leads)
			wake(w);
		else if (c->leader_until)
			ring_leader(c);
	}
}

bool is_awaited(Connection *c, const void *argument) {
	EACH(Waiter, w, &c->waiters, link)
		if (w->argument == argument) return true;
	return false;
}

void pump(Connection *c) {
	int collects = PyGC_Disable(); // a collection could run any finalizer
	c->due = NEVER;
	receive(c);
	expire_requests(c);
	EACH(Send, s, &c->copying, copying) send_proceed(s);
	poll_markers(c);
	holds_return(c);
	EACH(Hold, h, &c->dirty, dirty) hold_settle(h);
	flush(c);
	wake_ready(c);
	if (collects) PyGC_Enable();
}

void pump_once(Connection *c) {
	c->pumps++;
	pump(c);
}

bool in_callback(Connection *c) {
	return c->has_background && pthread_equal(c->background, pthread_self());
}

bool check_may_wait(Connection *c) {
	if (!in_callback(c)) return true;
	PyErr_SetString(py.Error, "a callback runs on the client's background thread, and cannot wait for the worker");
	return false;
}

static bool has_work(void *connection) {
	Connection *c = connection;
	return rings_have_bytes(&c->rings) || c->leader_rung;
}

// wait_on_rings polls, and then sleeps for a short while. It reports whether something came, and needs no GIL.
static bool wait_on_rings(Connection *c, int64_t until) {
	rings_need_not_wake(&c->rings);
	if (c->lateness < TOO_LATE && spin(&c->spinner, until, has_work, c)) return true;
	rings_sleep(&c->rings, &c->leader_rung, MIN(until, after(SHORT_SLEEP)));
	bool came = has_work(c);
	if (!came) c->socket_ready = true; // a caller whose waits are all short would never see the socket's end
	return came;
}

// sleep_on_socket reports whether something came. It needs no GIL.
static bool sleep_on_socket(Connection *c, int64_t until) {
	if (c->reading && !rings_must_wake(&c->rings)) return true;
	short events = socket_events(c);
	struct pollfd fds[] = {{events ? c->socket : -1, events, 0}, {c->leader_bell, POLLIN, 0}};
	struct timespec span = span_until(until);
	ppoll(fds, 2, &span, NULL);
	if (fds[0].revents & ~POLLOUT) c->socket_ready = true;
	if (fds[1].revents) c->leader_rung = true;
	return fds[0].revents;
}

// lead polls or sleeps, and then pumps. It reports whether something came.
static bool lead(Connection *c, Waiter *w, int64_t until, bool spins) {
	c->led = w->leads = true;
	c->leader_until = until;
	c->leader_until = MAX(until = MIN(until, c->due), 1);
	spins = spins && c->rings.memory && c->reading && !c->blocked;

	bool came;
	Py_BEGIN_ALLOW_THREADS
	came = spins ? wait_on_rings(c, until) : sleep_on_socket(c, until);
	if (atomic_exchange(&c->leader_rung, false)) eventfd_read(c->leader_bell, &(eventfd_t){0});
	c->leader_until = 0;
	Py_END_ALLOW_THREADS

	c->pumps++;
	pump(c);
	c->led = w->leads = false;
	return came;
}

static void follow(Waiter *w, int64_t until) {
	w->woken = 0;
	Py_BEGIN_ALLOW_THREADS
	struct timespec span = span_until(until);
	syscall(SYS_futex, &w->woken, FUTEX_WAIT_PRIVATE, 0, &span);
	Py_END_ALLOW_THREADS
}

// hand_over finds someone else to read.
static void hand_over(Connection *c) {
	if (c->led) return;
	EACH(Waiter, w, &c->waiters, link) {
		if (w->ready(w->argument)) continue;
		wake(w);
		return;
	}
	renew_wake_up(c);
	reschedule_background(c);
	if (c->failure) notify_background(c);
}

int await_until(Connection *c, bool (*ready)(void *), void *argument, int64_t deadline) {
	if (ready(argument)) return 1;
	if (deadline != NEVER && now() >= deadline) {
		pump_once(c);
		drop_pending();
		return ready(argument);
	}
	if (!check_may_wait(c)) return -1;

	Waiter w = {.ready = ready, .argument = argument};
	int64_t start = now();
	for (bool spins = true;;) {
		int64_t until = MIN(deadline, now() + LONGEST_SLEEP);
		bool spun = spins;
		link_before(&c->waiters, &w.link);
		if (c->led || c->socket < 0)
			follow(&w, until);
		else
			spins = lead(c, &w, until, spins);
		unlink_node(&w.link);

		// What follows may run Python for any time, and wait in its turn.
		bool over = ready(argument) || now() >= deadline;
		if (over || (!spun && !spins)) hand_over(c);
		drop_pending();
		if (!over && PyErr_CheckSignals()) {
			hand_over(c);
			return -1;
		}
		if (ready(argument) || now() >= deadline) {
			if (!over) hand_over(c);
			c->lateness = now() - start > spin_time ? MIN(c->lateness + 2, MOST_LATE) : MAX(c->lateness - 1, 0);
			return ready(argument);
		}
	}
}

bool copy_interruptibly(Pieces *pieces, Direction direction) {
	if (laid_size(pieces) < WORTH_UNLOCKING) {
		copy_now(pieces, direction);
		return true;
	}
	Job *job = job_start(pieces, direction, true, NULL, NULL);
	bool interrupted = false;
	for (bool ended = false; !ended;) {
		Py_BEGIN_ALLOW_THREADS
		ended = job_help(job);
		Py_END_ALLOW_THREADS
		if (!ended && !interrupted && (interrupted = PyErr_CheckSignals())) job_stop(job);
	}
	job_free(job);
	return !interrupted;
}
