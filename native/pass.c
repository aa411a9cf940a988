// Submitting a pass.

#include "native.h"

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

tf_report tf_run(uintptr_t ctx, uintptr_t stream, const tf_copy *copies, size_t count,
		 bool to_host, bool batch) {
	// Set field by field: an initialiser would clear the arrays on every pass.
	struct pass p;
	p.stream = (tf_stream)stream;
	p.to_host = to_host;
	p.batch = batch && tf_has_batch();
	p.base = p.extent = p.count = 0;
	p.report = (tf_report){.result = tf_enter(ctx)};
	if (p.report.result.code) return p.report;

	tf_result submitted = submit(&p, copies, count);
	// Even after a failure: earlier copies are in flight, and the caller is
	// about to reuse their memory.
	tf_result synced = TF_CALL(cuStreamSynchronize, p.stream);
	p.report.syncs++;
	tf_leave();

	// A failed sync is the worse news, as it usually means a lost context.
	p.report.result = synced.code ? synced : submitted;
	return p.report;
}
