// The gather kernel and its scatter twin. Launch either with a grid of (jobs,
// slices, 1) and a block of (256, 1, 1). Any number of slices does the whole of
// each job. After a change here or in move.h, run scripts/build-kernel.sh.

#include "move.h"

static_assert(sizeof(tf_job) == 128, "tf_job");

TF_INLINE tf_word tf_load_bytes(uint64_t address, unsigned size) {
	const void *p = __cvta_global_to_generic(address);
	if (size == 16) {
		ulonglong2 both = *(const ulonglong2 *)p;
		return {both.x, both.y};
	}
	if (size == 8) return {*(const uint64_t *)p, 0};
	if (size == 4) return {*(const uint32_t *)p, 0};
	if (size == 2) return {*(const uint16_t *)p, 0};
	return {*(const uint8_t *)p, 0};
}

TF_INLINE void tf_store_bytes(uint64_t address, unsigned size, tf_word word) {
	void *p = __cvta_global_to_generic(address);
	if (size == 16)
		*(ulonglong2 *)p = make_ulonglong2(word.low, word.high);
	else if (size == 8)
		*(uint64_t *)p = word.low;
	else if (size == 4)
		*(uint32_t *)p = (uint32_t)word.low;
	else if (size == 2)
		*(uint16_t *)p = (uint16_t)word.low;
	else
		*(uint8_t *)p = (uint8_t)word.low;
}

TF_INLINE void do_slice(const tf_job *jobs, bool gather) {
	// The table may be across the bus, so a block reads its job once.
	enum { FIELDS = sizeof(tf_job) / sizeof(uint64_t) };
	__shared__ tf_job job;
	if (threadIdx.x < FIELDS)
		((uint64_t *)&job)[threadIdx.x] = ((const uint64_t *)&jobs[blockIdx.x])[threadIdx.x];
	__syncthreads();

	tf_cut cut = tf_cut_job(&job);
	uint64_t threads = gridDim.y * TF_BLOCK;
	for (uint64_t unit = blockIdx.y * TF_BLOCK + threadIdx.x; unit < cut.units; unit += threads)
		tf_move(&job, cut, unit, gather);
}

extern "C" __global__ void __launch_bounds__(TF_BLOCK) tf_gather(const tf_job *jobs) {
	do_slice(jobs, true);
}

extern "C" __global__ void __launch_bounds__(TF_BLOCK) tf_scatter(const tf_job *jobs) {
	do_slice(jobs, false);
}
