// Polling for an answer. Waking a sleeping thread costs more than all else in a small pass,
// so a caller polls first. internal/transport/sock/spin.go does the same for Go.

#include "connection.h"

#include <sched.h>

// A caller polls for longer than a worker, since its answer takes several hops.
enum { HOPS = 5 };
static int64_t spin_time = HOPS * 200 * MICROSECOND;
// Polling for an answer that comes late only takes the core from the threads that make it. So
// each late answer counts against polling, and each prompt one half as much for it.
enum { TOO_LATE = 4, MOST_LATE = 8 };
// A yield that lasts this long went to a thread that is computing. A frame that came
// meanwhile was delayed: had we slept, it would have preempted that thread.
#define SLOW_YIELD (2 * MILLISECOND)
// A yield that is over this soon found no other thread. After some of those in a row,
// each lengthens the time until the next by a step.
#define QUICK_YIELD MICROSECOND
#define ALONE_AFTER 16
#define ALONE_STEP (MICROSECOND / 2)
#define MAX_ALONE (20 * MICROSECOND)

void configure_spin(void) {
	static const struct {
		const char *name;
		int64_t span;
	} units[] = {{"", 0}, {"ns", 1}, {"us", MICROSECOND}, {"µs", MICROSECOND}, {"ms", MILLISECOND}, {"s", SECOND}};
	char *text = getenv("TENSORFERRY_SPIN"), *unit;
	double number = text ? strtod(text, &unit) : -1;
	for (size_t i = 0; number >= 0 && number < 1e8 && unit != text && i < sizeof units / sizeof *units; i++)
		if (!strcmp(unit, units[i].name) && (units[i].span || !number)) spin_time = HOPS * number * units[i].span;
}

bool may_spin(Connection *c) {
	return spin_time && c->rings.memory && c->reading && !c->blocked && c->lateness < TOO_LATE &&
	       now() >= c->spin_after;
}

void note_wait(Connection *c, int64_t span) {
	c->lateness = span > spin_time ? MIN(c->lateness + 2, MOST_LATE) : MAX(c->lateness - 1, 0);
}

// cpu_relax leaves the core's resources to its other hardware thread for a moment.
static void cpu_relax(void) {
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

bool spin(Connection *c, int64_t until) {
	rings_need_not_wake(&c->rings);
	int64_t yielded = now(), took = 0;
	until = MIN(until, yielded + spin_time);
	while (!rings_have_bytes(&c->rings) && !c->leader_rung) {
		int64_t at = now();
		if (at >= until) return false;
		if (at - yielded < c->alone) {
			cpu_relax();
			continue;
		}
		sched_yield();
		yielded = now();
		took = yielded - at;
		c->alone = took > QUICK_YIELD ? -ALONE_AFTER * ALONE_STEP : MIN(c->alone + ALONE_STEP, MAX_ALONE);
	}
	if (took > SLOW_YIELD) c->spin_after = yielded + MIN(10 * took, SECOND);
	return true;
}
