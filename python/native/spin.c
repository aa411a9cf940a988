#include "spin.h"

#include <sched.h>

// A caller polls for longer than a worker, since its answer takes several hops.
enum { HOPS = 5 };
int64_t spin_time = HOPS * 200 * MICROSECOND;
// While other threads want the core, polling lasts only one part in so many of that.
enum { CROWDED_SHARE = 4 * HOPS };

// A yield that is over this soon found no other thread. After many of those in a row,
// each lengthens the time until the next by a step.
#define QUICK_YIELD (2 * MICROSECOND)
#define ALONE_AFTER 1000
#define ALONE_STEP (MICROSECOND / 2)
#define MAX_ALONE (20 * MICROSECOND)

// A yield that lasts this long went to a thread that computes. Polling pauses once those have
// taken more than one part in so many of the time, and then this much more.
#define SLOW_YIELD (70 * MICROSECOND)
#define SLOW_SHARE 5
#define SLOW_BURST (3 * MILLISECOND)
// A pause is twice as long as the last, unless polling has gone well for so many waits.
#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (320 * MILLISECOND)
#define GOOD_WAITS 2000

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

// cpu_relax leaves the core's resources to its other hardware thread for a moment.
static void cpu_relax(void) {
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

static void note_yield(Spinner *s, int64_t end, int64_t took) {
	s->alone = took <= QUICK_YIELD ? MIN(s->alone + ALONE_STEP, MAX_ALONE) : -ALONE_AFTER * ALONE_STEP;
	if (took <= SLOW_YIELD) return;
	s->lost = MAX(s->lost - (end - s->lost_at - took) / SLOW_SHARE, 0) + took;
	s->lost_at = end;
	if (s->lost <= SLOW_BURST) return;
	s->pause = s->waits > GOOD_WAITS ? FIRST_PAUSE : MIN(MAX(2 * s->pause, FIRST_PAUSE), LONGEST_PAUSE);
	s->not_before = end + s->pause;
	s->waits = 0;
}

bool spin(Spinner *s, int64_t until, bool (*found)(void *), void *argument) {
	int64_t yielded = now();
	if (yielded < s->not_before) return false;
	until = MIN(until, yielded + (s->alone < 0 ? spin_time / CROWDED_SHARE : spin_time));
	s->waits++;
	while (!found(argument)) {
		int64_t at = now();
		if (at >= until) return false;
		if (at - yielded < s->alone) {
			cpu_relax();
			continue;
		}
		sched_yield();
		yielded = now();
		note_yield(s, yielded, yielded - at);
	}
	return true;
}
