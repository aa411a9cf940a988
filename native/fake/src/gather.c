// The twin of the gather and scatter kernels: their own indexing code, with every
// access checked.

#include "fake.h"

#include <setjmp.h>

#include "../../kernel/move.h"

_Static_assert(sizeof(tf_job) == 128, "tf_job");

// The launch in progress.
static CUcontext context;
static jmp_buf aborted;
static struct range readable, writable; // where the last load and store went

static _Noreturn void abort_launch(CUresult code, const char *why) {
	lose(context, refuse(code, why));
	longjmp(aborted, 1);
}

static struct range find(uint64_t address, unsigned size, bool writing) {
	const struct range *own = allocation(address, 1);
	struct range r = own ? *own : mapped_host(address);
	if (!r.bytes || size > r.end - address || (own && r.ctx != context))
		abort_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel left its GPU's memory and mapped host memory");
	if (writing && r.flags & CU_MEMHOSTREGISTER_READ_ONLY)
		abort_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel wrote to memory registered read-only");
	if (r.kind == IMPORTED && r.export->gone)
		abort_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel used an import that its exporter had freed");
	return r;
}

static inline char *reach(struct range *last, uint64_t address, unsigned size) {
	if (address & (size - 1)) abort_launch(CUDA_ERROR_MISALIGNED_ADDRESS, "a kernel's access is misaligned");
	if (address < last->start || address >= last->end || size > last->end - address)
		*last = find(address, size, last == &writable);
	return last->bytes + (address - last->start);
}

TF_INLINE tf_word tf_load_bytes(uint64_t address, unsigned size) {
	tf_word word = {0, 0};
	memcpy(&word, reach(&readable, address, size), size);
	return word;
}

TF_INLINE void tf_store_bytes(uint64_t address, unsigned size, tf_word word) {
	memcpy(reach(&writable, address, size), &word, size);
}

// The jobs run last to first, as they have no order. The slices only share out
// a job's units, so their number changes nothing.
static void launch(uint64_t table, uint64_t count, bool gather) {
	while (count--) {
		tf_job job;
		for (unsigned at = 0; at < sizeof job; at += 8)
			memcpy((char *)&job + at, reach(&readable, table + count * sizeof job + at, 8), 8);
		if (job.bytes && !job.run) abort_launch(CUDA_ERROR_LAUNCH_FAILED, "a job's run is 0");
		tf_cut cut = tf_cut_job(&job);
		for (uint64_t unit = 0; unit < cut.units; unit++) tf_move(&job, cut, unit, gather);
	}
}

void run_jobs(CUcontext ctx, const struct op *op) {
	context = ctx;
	readable = writable = (struct range){0};
	if (!setjmp(aborted)) launch(op->arguments[0], op->arguments[1], op->arguments[2]);
}
