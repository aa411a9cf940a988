// Copying pieces, as fast as one thread can.

#include "copy.h"
#include "wire.h"

#ifdef __x86_64__
#include <immintrin.h>

// The processor fetches ahead by itself only once a run has gone on for a while. Within a
// short one, the copy asks for what it will read this much later, in the next run too.
#define SHORT_RUN (64 * KIB)
#define AHEAD (4 * KIB)

// Non-temporal stores skip reading the target into the cache, where a large pass would not stay.
__attribute__((target("avx2"))) static void stream(char *to, const char *from, size_t size, const char *next) {
	size_t head = -(uintptr_t)to % 64, ahead = MIN(AHEAD, size);
	memcpy(to, from, head);
	size_t i = head;
	for (; i + 64 <= size; i += 64) {
		if (next) __builtin_prefetch(i + ahead < size ? from + i + ahead : next + (i + ahead - size), 0, 2);
		__m256i low = _mm256_loadu_si256((const __m256i *)(from + i));
		__m256i high = _mm256_loadu_si256((const __m256i *)(from + i + 32));
		_mm256_stream_si256((__m256i *)(to + i), low);
		_mm256_stream_si256((__m256i *)(to + i + 32), high);
	}
	memcpy(to + i, from + i, size - i);
}

static void copy_run(char *to, const char *from, size_t size, bool streaming, const char *next) {
	if (streaming && size >= 512 && __builtin_cpu_supports("avx2"))
		stream(to, from, size, size <= SHORT_RUN ? next : NULL);
	else
		memcpy(to, from, size);
}

static void end_streaming(void) {
	_mm_sfence();
}
#else
static void copy_run(char *to, const char *from, size_t size, bool streaming, const char *next) {
	memcpy(to, from, size);
}

static void end_streaming(void) {}
#endif

static void copy_runs(char *to, int64_t to_step, const char *from, int64_t from_step, uint64_t count, uint64_t run,
		      bool streaming) {
// With a constant size, memcpy is one move.
#define RUNS_OF(size) \
	case size: \
		for (uint64_t i = 0; i < count; i++) memcpy(to + (int64_t)i * to_step, from + (int64_t)i * from_step, size); \
		return;
	switch (run) {
		RUNS_OF(1) RUNS_OF(2) RUNS_OF(4) RUNS_OF(8) RUNS_OF(16)
	}
	for (; count--; to += to_step, from += from_step) copy_run(to, from, run, streaming, from + from_step);
}

static void copy_pattern(const Piece *piece, Direction direction, bool streaming) {
	const Pattern *p = piece->pattern;
	int64_t index[MAX_RANK], step = p->dimensions[0].stride;
	uint64_t within = piece->skip % p->run, number = piece->skip / p->run;
	uintptr_t spread = piece->spread;
	for (int d = 0; d < p->rank; d++) {
		index[d] = number % p->dimensions[d].count;
		number /= p->dimensions[d].count;
		spread += index[d] * p->dimensions[d].stride;
	}

	char *dense = (char *)piece->dense;
	for (uint64_t left = piece->size; left; within = 0) {
		// Either whole runs, up to the end of the fastest dimension, or a part of one.
		uint64_t run = MIN(p->run - within, left), count = 1;
		if (run == p->run) count = MIN(left / run, (uint64_t)(p->dimensions[0].count - index[0]));
		if (direction == GATHER)
			copy_runs(dense, run, (char *)(spread + within), step, count, run, streaming);
		else
			copy_runs((char *)(spread + within), step, dense, run, count, run, streaming);
		dense += count * run;
		left -= count * run;

		index[0] += count;
		spread += count * step;
		for (int d = 0; d + 1 < p->rank && index[d] == p->dimensions[d].count; d++) {
			spread += p->dimensions[d + 1].stride - index[d] * p->dimensions[d].stride;
			index[d] = 0;
			index[d + 1]++;
		}
	}
}

static char *side(const Piece *piece, bool dense) {
	return (char *)(dense ? piece->dense : piece->spread + piece->skip);
}

void copy_range(Cursor from, uint64_t size, Direction direction, bool streaming) {
	bool gathers = direction == GATHER;
	for (; size; from.next++, from.done = 0) {
		Piece part = cut_piece(*from.next, from.done, MIN(from.next->size - from.done, size));
		size -= part.size;
		if (part.pattern)
			copy_pattern(&part, direction, streaming);
		else
			copy_run(side(&part, gathers), side(&part, !gathers), part.size, streaming,
				 size ? side(from.next + 1, !gathers) : NULL);
	}
	if (streaming) end_streaming();
}
