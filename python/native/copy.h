// Pieces of tensors, and copying them within host memory.
#ifndef COPY_H
#define COPY_H

#include "base.h"

// A Pattern is runs of bytes that lie apart. Its dimensions go from the fastest to the slowest.
typedef struct {
	uint64_t run;
	int rank;
	struct {
		int64_t count, stride;
	} dimensions[];
} Pattern;

// A Piece pairs bytes of a user's tensor with as many that lie together.
typedef struct {
	uint64_t position;      // counts the bytes of all tensors before it, without padding
	uintptr_t spread;       // the first byte of what the piece was cut from
	const Pattern *pattern; // how that goes on; NULL if it lies together
	uint64_t skip, size;    // which of its bytes the piece has
	uintptr_t dense;        // where those go, or come from
	bool starts_tensor;
} Piece;

typedef VECTOR(Piece) Pieces;

// pieces.c. All of it works without the GIL.

// cut_piece returns size bytes of a piece, from an offset on.
Piece cut_piece(Piece piece, uint64_t offset, uint64_t size);
// add_piece appends a piece, or lengthens the last if both of its sides go on there.
void add_piece(Pieces *pieces, Piece piece);
// pattern_extent gives the bytes that a pattern touches, as offsets from its first.
void pattern_extent(const Pattern *pattern, int64_t *low, int64_t *high);

// A Run says that a pass's bytes from a position on lie together at an address.
typedef struct {
	uint64_t position;
	uintptr_t address;
} Run;
typedef VECTOR(Run) Runs;

// place_pieces appends pieces, which ascend, with their dense sides in the runs.
void place_pieces(Pieces *out, const Pieces *pieces, const Runs *runs);

// A Cursor is what is left of a list of pieces.
typedef struct {
	const Piece *next, *end;
	uint64_t done; // of next
} Cursor;

static inline Cursor cursor_over(const Pieces *pieces) {
	return (Cursor){pieces->at, pieces->at + pieces->count, 0};
}

// lay_out takes as much as fits a buffer, and appends it with its dense sides there.
// Tensors are aligned as in the arena, so that they can go on from there as one copy.
void lay_out(Pieces *out, Cursor *from, uintptr_t buffer, uint64_t room);
// laid_size returns the room that lay_out needs for all of the pieces.
uint64_t laid_size(const Pieces *pieces);

// memcopy.c

typedef enum { GATHER, SCATTER } Direction; // to the dense side, or from it

// copy_range copies the next bytes of a cursor, and needs no GIL. With streaming, it keeps
// the target out of the caches.
void copy_range(Cursor from, uint64_t size, Direction direction, bool streaming);

// copy_pool.c. All of it works without the GIL.

// A Job is a copy that the pool's threads share. Whoever waits for it works too.
typedef struct Job Job;

// job_start takes over the pieces. If helped, some thread must call job_help until the job
// has ended, or stop it. A thread of the pool that ends it calls ended, unless that is NULL.
Job *job_start(Pieces *pieces, Direction direction, bool helped, void (*ended)(void *), void *argument);
// job_promise_help promises a call of job_help. Until that returns, the job has not ended.
void job_promise_help(Job *job);
// job_help works for some milliseconds at most, and reports whether the job has ended.
bool job_help(Job *job);
// job_help_until_nearly_done is job_help, but in a long job it returns when little is left, and reports that once.
bool job_help_until_nearly_done(Job *job);
// job_stop skips what has not begun.
void job_stop(Job *job);
bool job_has_ended(Job *job);
uint64_t job_copied(Job *job);
// job_free needs the job to have ended.
void job_free(Job *job);

// copy_now copies the pieces, on several threads if they are large, and empties the list.
void copy_now(Pieces *pieces, Direction direction);
void copy_pool_after_fork(void);

// A copy of less is over sooner than another thread could take the GIL and give it back.
#define WORTH_UNLOCKING (64 * KIB)

#endif
