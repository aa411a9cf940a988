// The two rings in shared memory that carry a connection's frames.
//
// This is the client's end of internal/transport/ring, whose comment gives the reasoning. The shared
// words are sequentially consistent atomics, as they are there. Nothing here sets an exception.
#ifndef RING_H
#define RING_H

#include "base.h"

enum { RING_SIZE = 64 << 10 }; // of each direction

typedef struct {
	char *memory;           // NULL while the socket carries the frames
	uint64_t read, written; // this end's own positions
	uint64_t seen;          // how much the worker had read, when that was last checked
} Rings;

// rings_open maps the worker's file. If it fails, it sets errno.
bool rings_open(Rings *r, int file);
void rings_close(Rings *r);

// These two return how many bytes they copied, or -1 if the memory has been overwritten.
// They set *wake if the caller must wake the worker.
ssize_t rings_read(Rings *r, char into[static RING_SIZE], bool *wake);
// If there is no room, the worker will wake this end once there is.
ssize_t rings_write(Rings *r, const char *bytes, size_t size, bool *wake);

// The rest needs no GIL, and may be called without rings.

bool rings_have_bytes(const Rings *r);
// rings_must_wake has the worker use the socket with its next bytes, and reports whether none have come.
// Only then may the caller sleep on the socket.
bool rings_must_wake(const Rings *r);
// rings_need_not_wake undoes that, for a caller that will poll.
void rings_need_not_wake(const Rings *r);
// rings_sleep sleeps on a futex, which costs both sides less than the socket but does not notice its end.
// It returns when bytes have come, at a signal, or at a time. rings_wake ends it too, once *woken is set.
void rings_sleep(const Rings *r, const _Atomic bool *woken, int64_t until);
void rings_wake(const Rings *r);

#endif
