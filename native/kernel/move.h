// Which bytes the gather and scatter kernels move, and by which accesses. The
// GPU compiles this as part of kernel.cu, and the fake driver runs it on the host.
//
// A job is cut into units, which touch disjoint destinations and may run in any
// order. Each is about one aligned word of 16 bytes, and neighbouring units have
// neighbouring words, so a warp's accesses coalesce. No access is misaligned,
// and none touches a byte outside the job.
#ifndef TF_MOVE_H
#define TF_MOVE_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define TF_INLINE static __device__ __forceinline__
#else
#define TF_INLINE static inline
#endif

enum { TF_DIMENSIONS = 5, TF_BLOCK = 256 };

// A job pairs bytes that lie together with bytes that lie in runs. For i in
// [0, bytes), with b = skip + i and r = b / run, packed + i is paired with
//
//	spread + b % run + sum(digit_k(r) * stride[k])
//
// Digit 0 is the fastest and has base count[0]. The first count of 0 ends the
// dimensions.
typedef struct tf_job {
	uint64_t packed, spread, skip, bytes, run, reserved;
	uint64_t count[TF_DIMENSIONS];
	int64_t stride[TF_DIMENSIONS];
} tf_job;

// A word is 16 bytes, little-endian.
typedef struct {
	uint64_t low, high;
} tf_word;

// The includer defines these. The size is 1, 2, 4, 8 or 16 and divides the
// address. A load fills the rest of the word with zeros.
TF_INLINE tf_word tf_load_bytes(uint64_t address, unsigned size);
TF_INLINE void tf_store_bytes(uint64_t address, unsigned size, tf_word word);

// From this length on, a run is copied on its own. Shorter ones share words.
enum { TF_LONG_RUN = 128 };

typedef struct {
	uint64_t units;
	uint64_t first_run;
	uint64_t units_per_run; // 0 for short runs
	unsigned item;          // short runs: the widest access that suits them all
} tf_cut;

TF_INLINE uint64_t tf_min(uint64_t a, uint64_t b) {
	return a < b ? a : b;
}

TF_INLINE uint64_t tf_max(uint64_t a, uint64_t b) {
	return a > b ? a : b;
}

// tf_width returns the largest size of an access that divides n.
TF_INLINE unsigned tf_width(uint64_t n) {
	unsigned bits = (unsigned)n | 16;
	return bits & -bits;
}

// tf_from returns the bytes of word from number at on, for at below 16.
TF_INLINE tf_word tf_from(tf_word word, unsigned at) {
	tf_word out = {at < 8 ? word.low : word.high, at < 8 ? word.high : 0};
	unsigned bits = at % 8 * 8;
	if (bits) out.low = out.low >> bits | out.high << (64 - bits), out.high >>= bits;
	return out;
}

// tf_put returns word with part laid over its zeros from byte number at on.
TF_INLINE tf_word tf_put(tf_word word, unsigned at, tf_word part) {
	unsigned bits = at % 8 * 8;
	if (bits) part.high = part.high << bits | part.low >> (64 - bits), part.low <<= bits;
	word.low |= at < 8 ? part.low : 0;
	word.high |= at < 8 ? part.high : part.low;
	return word;
}

// tf_read loads up to 16 bytes at any alignment.
TF_INLINE tf_word tf_read(uint64_t address, unsigned size) {
	tf_word word = {0, 0};
	for (unsigned at = 0, step = tf_width(address | size); at < size; at += step)
		word = tf_put(word, at, tf_load_bytes(address + at, step));
	return word;
}

// tf_write stores up to 16 bytes at any alignment.
TF_INLINE void tf_write(uint64_t address, unsigned size, tf_word word) {
	for (unsigned at = 0, step = tf_width(address | size); at < size; at += step)
		tf_store_bytes(address + at, step, tf_from(word, at));
}

// tf_run_start returns the address of run number r.
TF_INLINE uint64_t tf_run_start(const tf_job *job, uint64_t r) {
	uint64_t address = job->spread;
	for (int k = 0; r && k < TF_DIMENSIONS && job->count[k]; k++) {
		uint64_t rest = r / job->count[k];
		address += (r - rest * job->count[k]) * (uint64_t)job->stride[k];
		r = rest;
	}
	return address;
}

TF_INLINE tf_cut tf_cut_job(const tf_job *job) {
	tf_cut cut = {0, 0, 0, 0};
	if (!job->bytes || !job->run) return cut;
	cut.first_run = job->skip / job->run;
	uint64_t runs = (job->skip + job->bytes - 1) / job->run - cut.first_run + 1;
	if (runs == 1 || job->run >= TF_LONG_RUN) {
		// Enough at the worst alignment.
		cut.units_per_run = (tf_min(job->run, job->bytes) + 30) / 16;
		cut.units = runs * cut.units_per_run;
		return cut;
	}
	uint64_t all = job->run | job->spread | (job->packed - job->skip);
	for (int k = 0; k < TF_DIMENSIONS && job->count[k]; k++) all |= (uint64_t)job->stride[k];
	cut.item = tf_width(all);
	cut.units = (job->packed % 16 + job->bytes + 15) / 16;
	return cut;
}

// tf_clip returns how many of the size bytes at start lie in their aligned word
// number index, and sets *at to the offset of the first.
TF_INLINE unsigned tf_clip(uint64_t start, uint64_t size, uint64_t index, uint64_t *at) {
	uint64_t head = start % 16;
	uint64_t begin = tf_max(index * 16, head), end = tf_min(index * 16 + 16, head + size);
	*at = begin - head;
	return begin < end ? (unsigned)(end - begin) : 0;
}

// tf_copy_word does the part of a plain copy that falls in the destination's
// aligned word number index.
TF_INLINE void tf_copy_word(uint64_t dst, uint64_t src, uint64_t size, uint64_t index) {
	uint64_t at;
	unsigned n = tf_clip(dst, size, index, &at), skew = (unsigned)((src + at) % 16);
	if (n == 16 && !skew) {
		tf_store_bytes(dst + at, 16, tf_load_bytes(src + at, 16));
	} else if (n == 16 && at >= skew && at - skew + 32 <= size) {
		// The next lane loads the second word too, so it comes from the cache.
		tf_word first = tf_load_bytes(src + at - skew, 16);
		tf_word second = tf_load_bytes(src + at - skew + 16, 16);
		tf_store_bytes(dst + at, 16, tf_put(tf_from(first, skew), 16 - skew, second));
	} else {
		tf_write(dst + at, n, tf_read(src + at, n));
	}
}

TF_INLINE void tf_move_long(const tf_job *job, tf_cut cut, uint64_t unit, bool gather) {
	uint64_t nth = unit < cut.units_per_run ? 0 : unit / cut.units_per_run;
	uint64_t r = cut.first_run + nth, start = r * job->run;
	uint64_t begin = tf_max(start, job->skip);
	uint64_t size = tf_min(job->run - (begin - start), job->skip + job->bytes - begin);
	uint64_t packed = job->packed + (begin - job->skip);
	uint64_t spread = tf_run_start(job, r) + (begin - start);
	tf_copy_word(gather ? packed : spread, gather ? spread : packed, size, unit - nth * cut.units_per_run);
}

// tf_move_short moves one word of the packed side, which may be across the bus,
// in one access, and its other side item by item.
TF_INLINE void tf_move_short(const tf_job *job, tf_cut cut, uint64_t unit, bool gather) {
	uint64_t offset;
	unsigned size = tf_clip(job->packed, job->bytes, unit, &offset);
	uint64_t packed = job->packed + offset;
	unsigned step = tf_width(cut.item | packed | size), run = (unsigned)job->run;

	uint64_t r = (job->skip + offset) / run, start = tf_run_start(job, r);
	unsigned within = (unsigned)(job->skip + offset - r * run);
	// How many runs, this one included, are a plain stride apart.
	uint64_t row = job->count[0] ? job->count[0] - r % job->count[0] : 1;

	tf_word word = {0, 0};
	if (!gather) word = tf_read(packed, size);
	for (unsigned at = 0; at < size; at += step, within += step) {
		if (within == run) {
			within = 0, r++;
			if (--row)
				start += (uint64_t)job->stride[0];
			else
				start = tf_run_start(job, r), row = tf_max(job->count[0], 1);
		}
		if (gather)
			word = tf_put(word, at, tf_load_bytes(start + within, step));
		else
			tf_store_bytes(start + within, step, tf_from(word, at));
	}
	if (gather) tf_write(packed, size, word);
}

// tf_move does one of a job's cut.units.
TF_INLINE void tf_move(const tf_job *job, tf_cut cut, uint64_t unit, bool gather) {
	if (cut.units_per_run)
		tf_move_long(job, cut, unit, gather);
	else
		tf_move_short(job, cut, unit, gather);
}

#endif
