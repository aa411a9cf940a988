// Runs move.h on many jobs, against the formula that defines them. It exits with
// 1 at a wrong byte, a misaligned access, a byte touched outside the job, a byte
// written twice, or a long run that is not moved in whole words.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../move.h"

// Addresses are offsets in memory. The packed side is in the first half.
enum { SIZE = 1 << 16, HALF = SIZE / 2 };
static unsigned char memory[SIZE], readable[SIZE], writable[SIZE];
static uint64_t narrow_bytes;
static tf_job job;
static bool gather;

static void check(bool ok, const char *problem) {
	if (ok) return;
	printf("%s: %s; the job is", gather ? "gather" : "scatter", problem);
	for (size_t i = 0; i < sizeof job / 8; i++) printf(" %lld", (long long)((int64_t *)&job)[i]);
	exit(1);
}

static void check_access(uint64_t address, unsigned size) {
	check(address < SIZE && size && size <= 16 && !(size & (size - 1)), "a wild access");
	check(address % size == 0, "a misaligned access");
	if (size < 16 && (address < HALF || job.run >= TF_LONG_RUN)) narrow_bytes += size;
}

TF_INLINE tf_word tf_load_bytes(uint64_t address, unsigned size) {
	check_access(address, size);
	for (unsigned i = 0; i < size; i++) check(readable[address + i], "a read outside the job");
	tf_word word = {0, 0};
	memcpy(&word, memory + address, size);
	return word;
}

TF_INLINE void tf_store_bytes(uint64_t address, unsigned size, tf_word word) {
	check_access(address, size);
	for (unsigned i = 0; i < size; i++) check(writable[address + i]--, "a write outside the job, or twice");
	memcpy(memory + address, &word, size);
}

static uint64_t spread_address(uint64_t i) {
	uint64_t b = job.skip + i, r = b / job.run, address = job.spread + b % job.run;
	for (int k = 0; k < 5 && job.count[k]; r /= job.count[k++]) address += r % job.count[k] * job.stride[k];
	return address;
}

static void run(void) {
	static uint64_t srcs[HALF], dsts[HALF];
	for (uint64_t i = 0; i < job.bytes; i++) {
		(gather ? dsts : srcs)[i] = job.packed + i;
		(gather ? srcs : dsts)[i] = spread_address(i);
		memory[srcs[i]] = (unsigned char)rand();
		readable[srcs[i]] = 1;
		writable[dsts[i]]++;
	}
	narrow_bytes = 0;
	tf_cut cut = tf_cut_job(&job);
	for (uint64_t unit = 0; unit < cut.units; unit++) tf_move(&job, cut, unit, gather);
	for (uint64_t i = 0; i < job.bytes; i++) {
		check(!writable[dsts[i]], "a byte was left out");
		check(memory[dsts[i]] == memory[srcs[i]], "a wrong byte");
		readable[srcs[i]] = 0;
	}
	uint64_t ends = job.run >= TF_LONG_RUN ? 2 * (job.bytes / job.run + 2) : 2;
	check(narrow_bytes <= 48 * ends, "narrow accesses far from an end");
}

static uint64_t below(uint64_t n) {
	return (uint64_t)rand() % n;
}

// random_job lays the dimensions out in any order and direction, with gaps. For
// a gather some repeat their bytes.
static void random_job(void) {
	uint64_t item = 1u << below(5);
	job = (tf_job){.run = item * (1 + below(below(3) ? 4 : 600 / item))};
	int rank = (int)below(6), order[5] = {0, 1, 2, 3, 4};
	for (int k = 1; k < rank; k++) {
		int other = (int)below(k + 1), was = order[other];
		order[other] = order[k], order[k] = was;
	}
	uint64_t extent = job.run, total = job.run, behind = 0;
	for (int i = 0; i < rank; i++) {
		int k = order[i];
		uint64_t stride = extent + item * below(3), count = 1 + below(7);
		if (stride * count > HALF / 2) count = 1;
		job.count[k] = count, job.stride[k] = gather && !below(8) ? 0 : (int64_t)stride;
		if (!below(4)) behind += job.stride[k] * (count - 1), job.stride[k] *= -1;
		extent = stride * count, total *= count;
	}
	if (rank < 4) job.count[rank + 1] = 2, job.stride[rank + 1] = 1; // past the end
	uint64_t grain = below(2) ? item : 1;
	job.packed = grain * below(32), job.spread = HALF + behind + grain * below(32);
	job.skip = below(2) ? 0 : below(total / grain) * grain;
	job.bytes = below(2) ? total - job.skip : below(total - job.skip + 1);
}

int main(void) {
	for (int way = 0; way < 2; way++) {
		gather = way;
		for (uint64_t packed = 0; packed < 16; packed++) {
			for (uint64_t spread = HALF; spread < HALF + 16; spread++) {
				for (uint64_t bytes = 0; bytes < 1000; bytes += bytes < 70 ? 1 : 301) {
					job = (tf_job){.packed = packed, .spread = spread, .bytes = bytes, .run = bytes};
					if (bytes) run();
					check(bytes || !tf_cut_job(&job).units, "an empty job has work");
				}
			}
		}
		for (int i = 0; i < 5000; i++) random_job(), run();
	}
	return 0;
}
