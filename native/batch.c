#include "batch.h"

// The size of a block, as kernel/move.h has it.
enum { BLOCK = 256 };

void tf_batch_begin(tf_batch *b, tf_stream stream, tf_direction direction, bool batched) {
	// Set field by field: an initialiser would clear the arrays on every pass.
	b->stream = stream;
	b->direction = direction;
	b->batched = batched && tf_has_batch();
	b->refused = false;
	b->submitted = b->count = 0;
	b->last = (tf_allocation){0};
}

static tf_result submit_batch(tf_batch *b) {
	// Any other order lets the driver read a source before earlier work on the
	// stream has written it.
	tf_copy_attributes in_order = {.src_access_order = TF_ACCESS_ORDER_STREAM, .flags = tf_copy_flags};
	struct CUmemcpyAttributes_st *attributes = (void *)&in_order;
	size_t first = 0, failed;

	if (tf_cu.cuMemcpyBatchAsync_v2)
		return TF_CALL(cuMemcpyBatchAsync_v2, b->dsts, b->srcs, b->sizes, b->count, attributes,
			       &first, 1, b->stream);
	return TF_CALL(cuMemcpyBatchAsync, b->dsts, b->srcs, b->sizes, b->count, attributes, &first, 1,
		       &failed, b->stream);
}

static tf_result submit_loop(tf_batch *b) {
	tf_result r = {0};
	for (size_t i = 0; i < b->count && !r.code; i++) {
		tf_ptr dst = b->dsts[i], src = b->srcs[i];
		if (b->direction == TF_TO_HOST)
			r = TF_CALL(cuMemcpyDtoHAsync_v2, (void *)dst, src, b->sizes[i], b->stream);
		else if (b->direction == TF_TO_DEVICE)
			r = TF_CALL(cuMemcpyHtoDAsync_v2, dst, (void *)src, b->sizes[i], b->stream);
		else
			r = TF_CALL(cuMemcpyDtoDAsync_v2, dst, src, b->sizes[i], b->stream);
	}
	return r;
}

tf_result tf_batch_flush(tf_batch *b) {
	tf_result r = {0};
	bool batched = b->batched && b->count > 1;
	if (batched) {
		r = submit_batch(b);
		if (r.code == TF_NOT_SUPPORTED || r.code == TF_NEEDS_NEWER_DRIVER) {
			// Should part of the batch have been queued, copying it again
			// does no harm.
			b->refused = true;
			b->batched = batched = false;
		}
	}
	if (!batched) r = submit_loop(b);
	if (!r.code) b->submitted += b->count;
	b->count = 0;
	return r;
}

// within_allocation returns how many of the size bytes at ptr belong to one
// allocation. Separate allocations are often neighbours, so their tensors get
// merged, and the driver refuses a copy that spans two. An address that the
// driver cannot place is left for the copy call to judge.
static size_t within_allocation(tf_allocation *last, tf_ptr ptr, size_t size) {
	if (ptr - last->base >= last->size) {
		if (tf_cu.cuMemGetAddressRange_v2(&last->base, &last->size, ptr)) last->size = 0;
		if (ptr - last->base >= last->size) return size;
	}
	size_t left = last->size - (ptr - last->base);
	return size < left ? size : left;
}

tf_result tf_batch_add(tf_batch *b, tf_copy c) {
	bool to_device = b->direction == TF_TO_DEVICE;
	while (c.size > 0) {
		if (b->count == TF_MAX_BATCH) {
			tf_result r = tf_batch_flush(b);
			if (r.code) return r;
		}
		size_t size = within_allocation(&b->last, c.device, c.size);
		b->dsts[b->count] = to_device ? c.device : c.host;
		b->srcs[b->count] = to_device ? c.host : c.device;
		b->sizes[b->count++] = size;
		c = (tf_copy){c.host + size, c.device + size, c.size - size};
	}
	return (tf_result){0};
}

tf_result tf_launch_jobs(tf_function kernel, tf_stream stream, tf_ptr table, size_t jobs, unsigned slices) {
	void *params[] = {&table};
	return TF_CALL(cuLaunchKernel, kernel, (unsigned)jobs, slices, 1, BLOCK, 1, 1, 0, stream, params, NULL);
}
