// Polling for something that is about to happen. internal/spin does the same for Go, and gives the reasons.
// None of it needs the GIL.
#ifndef SPIN_H
#define SPIN_H

#include "base.h"

// A Spinner remembers how polling has gone. Its zero value is ready, and one thread may use it at a time.
typedef struct {
	int64_t not_before;
	int64_t alone;         // how long to poll between two yields; negative while others want the core
	int64_t lost, lost_at; // to slow yields, beyond their share
	int64_t pause;
	uint64_t waits; // since that
} Spinner;

// spin_time is how long a caller polls for its answer.
extern int64_t spin_time;
void configure_spin(void);

// spin calls found until it reports true or a time has come, unless polling has lately done harm.
bool spin(Spinner *s, int64_t until, bool (*found)(void *), void *argument);

#endif
