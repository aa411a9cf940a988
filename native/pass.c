// Running a worker's pass.

#include "batch.h"

// The size of a tf_job, as kernel/move.h has it.
enum { JOB_SIZE = 128 };

// is_allocated reports whether a kernel can use all of a span. Where a copy call
// returns an error, a kernel would lose the context.
static bool is_allocated(tf_allocation *last, int ordinal, tf_span span) {
	for (;;) {
		if (span.start - last->base >= last->size) {
			int owner;
			if (tf_cu.cuMemGetAddressRange_v2(&last->base, &last->size, span.start) ||
			    span.start - last->base >= last->size ||
			    tf_cu.cuPointerGetAttribute(&owner, TF_POINTER_ORDINAL, span.start) || owner != ordinal)
				return false;
		}
		size_t left = last->size - (span.start - last->base);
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

static tf_result submit(tf_batch *b, const tf_copy *copies, size_t count) {
	tf_result r = {0};
	for (size_t i = 0; i < count && !r.code; i++) r = tf_batch_add(b, copies[i]);
	return r.code ? r : tf_batch_flush(b);
}

static tf_result launch(tf_batch *b, tf_pass pass, tf_round round) {
	if (!round.jobs) return (tf_result){0};
	tf_result r = tf_launch_jobs((tf_function)pass.kernel, b->stream, pass.table, round.jobs, round.slices);
	b->submitted += !r.code;
	return r;
}

// The stream orders the rounds, so each may reuse the device memory of the last.
static tf_result submit_rounds(tf_batch *b, tf_pass pass, const tf_round *rounds, const tf_copy *copies) {
	tf_result r = {0};
	for (size_t i = 0; i < pass.round_count && !r.code; i++) {
		if (pass.to_host) r = launch(b, pass, rounds[i]);
		if (!r.code) r = submit(b, copies, rounds[i].copies);
		if (!r.code && !pass.to_host) r = launch(b, pass, rounds[i]);
		pass.table += rounds[i].jobs * JOB_SIZE;
		copies += rounds[i].copies;
	}
	return r;
}

tf_report tf_run(tf_pass pass, const tf_span *spans, const tf_round *rounds, const tf_copy *copies) {
	tf_report report = {.result = tf_enter(pass.ctx)};
	if (report.result.code) return report;
	tf_batch b;
	tf_batch_begin(&b, (tf_stream)pass.stream, pass.to_host ? TF_TO_HOST : TF_TO_DEVICE, pass.batch);

	while (report.good_spans < pass.span_count && is_allocated(&b.last, pass.ordinal, spans[report.good_spans]))
		report.good_spans++;
	tf_result submitted = {0};
	if (report.good_spans == pass.span_count) submitted = submit_rounds(&b, pass, rounds, copies);

	// Even after a failure: earlier copies are in flight, and the caller is
	// about to reuse their memory. And in a lost context no span is found.
	tf_result synced = TF_CALL(cuStreamSynchronize, b.stream);
	tf_leave();

	// A failed sync is the worse news, as it usually means a lost context.
	report.result = synced.code ? synced : submitted;
	report.copies = b.submitted;
	report.syncs = 1;
	report.batch_refused = b.refused;
	return report;
}
