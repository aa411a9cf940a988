// Submitting a pass.

#include "native.h"

// The sizes of a tf_job and of a block, as kernel/move.h has them.
enum { JOB_SIZE = 128, BLOCK = 256 };

// Drivers have crashed on batches of tens of thousands of entries. At this
// length the cost of a call is already lost among its copies.
enum { MAX_BATCH = 1024 };

struct pass {
	tf_stream stream;
	bool to_host, batch;
	tf_report report;

	// The device allocation that was looked up last.
	tf_ptr base;
	size_t extent;

	// Copies that await submission.
	size_t count;
	tf_ptr dsts[MAX_BATCH], srcs[MAX_BATCH];
	size_t sizes[MAX_BATCH];
};

static tf_result submit_batch(struct pass *p) {
	// Any other order lets the driver read a source before earlier work on the
	// stream has written it.
	tf_copy_attributes in_order = {.src_access_order = TF_ACCESS_ORDER_STREAM};
	struct CUmemcpyAttributes_st *attributes = (void *)&in_order;
	size_t first = 0, failed;

	if (tf_cu.cuMemcpyBatchAsync_v2)
		return TF_CALL(cuMemcpyBatchAsync_v2, p->dsts, p->srcs, p->sizes, p->count, attributes,
			       &first, 1, p->stream);
	return TF_CALL(cuMemcpyBatchAsync, p->dsts, p->srcs, p->sizes, p->count, attributes, &first, 1,
		       &failed, p->stream);
}

static tf_result submit_loop(struct pass *p) {
	tf_result r = {0};
	for (size_t i = 0; i < p->count && !r.code; i++) {
		tf_ptr dst = p->dsts[i], src = p->srcs[i];
		if (p->to_host)
			r = TF_CALL(cuMemcpyDtoHAsync_v2, (void *)dst, src, p->sizes[i], p->stream);
		else
			r = TF_CALL(cuMemcpyHtoDAsync_v2, dst, (void *)src, p->sizes[i], p->stream);
	}
	return r;
}

static tf_result flush(struct pass *p) {
	tf_result r = {0};
	bool batch = p->batch && p->count > 1;
	if (batch) {
		r = submit_batch(p);
		if (r.code == TF_NOT_SUPPORTED || r.code == TF_NEEDS_NEWER_DRIVER) {
			// Should part of the batch have been queued, copying it again
			// does no harm.
			p->report.batch_refused = true;
			p->batch = batch = false;
		}
	}
	if (!batch) r = submit_loop(p);
	if (!r.code) p->report.copies += p->count;
	p->count = 0;
	return r;
}

// within_allocation returns how many of the size bytes at ptr belong to one
// allocation. Separate allocations are often neighbours, so their tensors get
// merged, and the driver refuses a copy that spans two. An address that the
// driver cannot place is left for the copy call to judge.
static size_t within_allocation(struct pass *p, tf_ptr ptr, size_t size) {
	if (ptr - p->base >= p->extent) {
		if (tf_cu.cuMemGetAddressRange_v2(&p->base, &p->extent, ptr)) p->extent = 0;
		if (ptr - p->base >= p->extent) return size;
	}
	size_t left = p->extent - (ptr - p->base);
	return size < left ? size : left;
}

static tf_result submit(struct pass *p, const tf_copy *copies, size_t count) {
	for (size_t i = 0; i < count; i++) {
		for (tf_copy c = copies[i]; c.size > 0;) {
			if (p->count == MAX_BATCH) {
				tf_result r = flush(p);
				if (r.code) return r;
			}
			size_t size = within_allocation(p, c.device, c.size);
			p->dsts[p->count] = p->to_host ? c.host : c.device;
			p->srcs[p->count] = p->to_host ? c.device : c.host;
			p->sizes[p->count++] = size;
			c = (tf_copy){c.host + size, c.device + size, c.size - size};
		}
	}
	return flush(p);
}

// is_allocated reports whether a kernel can use all of a span. Where a copy call
// returns an error, a kernel would lose the context.
static bool is_allocated(struct pass *p, int ordinal, tf_span span) {
	for (;;) {
		if (span.start - p->base >= p->extent) {
			int owner;
			if (tf_cu.cuMemGetAddressRange_v2(&p->base, &p->extent, span.start) ||
			    span.start - p->base >= p->extent ||
			    tf_cu.cuPointerGetAttribute(&owner, TF_POINTER_ORDINAL, span.start) || owner != ordinal)
				return false;
		}
		size_t left = p->extent - (span.start - p->base);
		if (span.size <= left) return true;

		// Memory that has no handle, like PyTorch's expandable segments, is
		// mapped in pieces, and one tensor may lie in several.
		uint64_t has_handle = 0;
		if (span.one_tensor &&
		    (tf_cu.cuPointerGetAttribute(&has_handle, TF_POINTER_HAS_HANDLE, span.start) || has_handle))
			return false;
		span.start += left, span.size -= left;
	}
}

static tf_result launch(struct pass *p, uintptr_t kernel, tf_ptr table, tf_round round) {
	if (!round.jobs) return (tf_result){0};
	void *params[] = {&table};
	tf_result r = TF_CALL(cuLaunchKernel, (tf_function)kernel, (unsigned)round.jobs, round.slices, 1,
			      BLOCK, 1, 1, 0, p->stream, params, NULL);
	p->report.copies += !r.code;
	return r;
}

// The stream orders the rounds, so each may reuse the device memory of the last.
static tf_result submit_rounds(struct pass *p, tf_pass pass, const tf_round *rounds, const tf_copy *copies) {
	tf_result r = {0};
	for (size_t i = 0; i < pass.round_count && !r.code; i++) {
		if (pass.to_host) r = launch(p, pass.kernel, pass.table, rounds[i]);
		if (!r.code) r = submit(p, copies, rounds[i].copies);
		if (!r.code && !pass.to_host) r = launch(p, pass.kernel, pass.table, rounds[i]);
		pass.table += rounds[i].jobs * JOB_SIZE;
		copies += rounds[i].copies;
	}
	return r;
}

tf_report tf_run(tf_pass pass, const tf_span *spans, const tf_round *rounds, const tf_copy *copies) {
	// Set field by field: an initialiser would clear the arrays on every pass.
	struct pass p;
	p.stream = (tf_stream)pass.stream;
	p.to_host = pass.to_host;
	p.batch = pass.batch && tf_has_batch();
	p.base = p.extent = p.count = 0;
	p.report = (tf_report){.result = tf_enter(pass.ctx)};
	if (p.report.result.code) return p.report;

	size_t good = 0;
	while (good < pass.span_count && is_allocated(&p, pass.ordinal, spans[good])) good++;
	p.report.good_spans = good;
	tf_result submitted = {0};
	if (good == pass.span_count) submitted = submit_rounds(&p, pass, rounds, copies);

	// Even after a failure: earlier copies are in flight, and the caller is
	// about to reuse their memory. And in a lost context no span is found.
	tf_result synced = TF_CALL(cuStreamSynchronize, p.stream);
	p.report.syncs++;
	tf_leave();

	// A failed sync is the worse news, as it usually means a lost context.
	p.report.result = synced.code ? synced : submitted;
	return p.report;
}
