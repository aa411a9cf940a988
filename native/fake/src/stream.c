// Streams.
//
// Work is done as late as the API allows: when a caller is told that it has
// ended, and only as much as that answer implies. The exception is work that
// another process may be waiting for, which the background thread does. Handles
// are never freed, so the use of a destroyed one is always caught.

#include "fake.h"

#include <time.h>

static CUstream streams;

static uint64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return (uint64_t)t.tv_sec * 1000000000 + (uint64_t)t.tv_nsec;
}

CUstream new_stream(CUcontext ctx, bool blocking) {
	CUstream s = must(malloc(sizeof *s));
	*s = (struct CUstream_st){.ctx = ctx, .live = true, .blocking = blocking, .next = streams};
	return streams = s;
}

CUresult resolve(CUstream *stream) {
	if (!*stream || *stream == CU_STREAM_LEGACY) *stream = current()->legacy;
	for (CUstream s = streams; s; s = s->next)
		if (s == *stream && s->live && s->ctx == current()) return CUDA_SUCCESS;
	return refuse(CUDA_ERROR_INVALID_HANDLE, "not a stream of the current context");
}

static void append(CUstream s, struct op op) {
	uint64_t start = now();
	if (s->first && s->last->ends_at > start) start = s->last->ends_at;
	op.ends_at = start + op.nanoseconds;
	struct op *added = must(malloc(sizeof op));
	*added = op;
	*(s->first ? &s->last->next : &s->first) = added;
	s->last = added;
	s->queued++;
	s->polled = false;
}

void order_with_legacy(CUstream s) {
	CUstream legacy = s->ctx->legacy;
	for (CUstream other = streams; other; other = other->next) {
		bool ordered = s == legacy ? other->blocking : s->blocking && other == legacy;
		if (ordered && other->ctx == s->ctx && other->first)
			append(s, (struct op){.kind = OP_WAIT, .other = other, .position = other->queued});
	}
}

static void pop(CUstream s) {
	struct op *op = s->first;
	s->first = op->next;
	s->done++;
	s->signals -= op->kind == OP_SIGNAL;
	free(op->early);
	free(op);
}

static uint64_t advance(CUstream s, uint64_t position);

// copy_in_halves lets the other streams do all that they can in the middle of a copy.
static void copy_in_halves(CUstream s, struct op op) {
	size_t half = op.size / 2;
	memmove(op.dst, op.src, half);
	s->running = true;
	for (CUstream other = streams; other; other = other->next) advance(other, other->queued);
	s->running = false;
	if (!s->ctx->lost) memmove(op.dst + half, op.src + half, op.size - half);
}

// advance does s's ops up to position. If one of them has yet to end, it stops
// there and returns how long that will take.
static uint64_t advance(CUstream s, uint64_t position) {
	while (s->done < position) {
		struct op *op = s->first;
		uint64_t time = now();
		if (s->running) return POLL_NANOSECONDS;
		if (op->ends_at > time) return op->ends_at - time;
		switch (op->kind) {
		case OP_COPY:
			if (op->export && op->export->gone)
				fault(s->ctx, "a copy used imported memory that its exporter had freed");
			else if (streams_interleave && !op->early)
				copy_in_halves(s, *op);
			else
				memmove(op->dst, op->early ? op->early : op->src, op->size);
			break;
		case OP_FILL:
			if (op->size) memset(op->dst, op->value, op->size);
			break;
		case OP_WAIT:
			if ((time = advance(op->other, op->position))) return time;
			break;
		case OP_CALL:
			op->call(s->ctx, op);
			break;
		case OP_SIGNAL:
			if (op->export->fired < op->position) op->export->fired = op->position;
			break;
		case OP_AWAIT:
			if (op->export->fired < op->position) return POLL_NANOSECONDS;
			break;
		case OP_FAULT:
			fault(s->ctx, op->why);
			break;
		}
		// Losing the context has emptied the stream.
		if (!s->ctx->lost) pop(s);
	}
	return 0;
}

// send_signals does the work before each signal that is due, and reports
// whether others remain.
static bool send_signals(void) {
	bool more = false;
	for (CUstream s = streams; s; s = s->next) {
		uint64_t position = s->done, due = s->done, time = now();
		for (struct op *op = s->signals ? s->first : NULL; op; op = op->next) {
			position++;
			if (op->kind == OP_SIGNAL && op->ends_at + signal_delay <= time) due = position;
		}
		advance(s, due);
		more |= s->signals > 0;
	}
	return more;
}

void enqueue(CUstream s, struct op op) {
	order_with_legacy(s);
	append(s, op);
	if (op.kind == OP_SIGNAL) {
		s->signals++;
		wake_background(send_signals);
	}
}

CUresult poll_stream(CUstream s, uint64_t position, bool *polled) {
	if (s->done >= position) return s->ctx->lost;
	// However quick the work, one poll is never enough.
	bool first = !*polled;
	*polled = true;
	return first || advance(s, position) ? CUDA_ERROR_NOT_READY : s->ctx->lost;
}

void finish(CUstream s, uint64_t position) {
	for (uint64_t left; (left = advance(s, position));) sleep_unlocked(left);
}

static bool touches(const char *a, size_t a_size, const char *b, size_t b_size) {
	return a && (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

static bool uses(const struct op *op, unsigned kind, const char *bytes, size_t size) {
	return op->kind == kind &&
	       (touches(op->dst, op->size, bytes, size) || touches(op->src, op->size, bytes, size));
}

bool has_pending_copy(const char *bytes, size_t size) {
	for (CUstream s = streams; s; s = s->next)
		for (struct op *op = s->first; op; op = op->next)
			if (uses(op, OP_COPY, bytes, size)) return true;
	return false;
}

void finish_kernels(const char *bytes, size_t size) {
	for (CUstream s = streams; s; s = s->next) {
		uint64_t position = s->done, last = 0;
		for (struct op *op = s->first; op; op = op->next) {
			position++;
			if (op->is_kernel || uses(op, OP_FILL, bytes, size)) last = position;
		}
		finish(s, last);
	}
}

void drop_work(CUcontext ctx) {
	for (CUstream s = streams; s; s = s->next) {
		for (; s->ctx == ctx && s->first; pop(s))
			if (faults_fire_events && s->first->kind == OP_SIGNAL)
				s->first->export->fired = s->first->position;
	}
}

void drop_streams(CUcontext ctx) {
	drop_work(ctx);
	for (CUstream s = streams; s; s = s->next)
		if (s->ctx == ctx) s->live = false;
}

CUresult cuStreamCreate(CUstream *out, unsigned flags) {
	ENTER(cuStreamCreate, NEED_CONTEXT);
	if (flags > CU_STREAM_NON_BLOCKING) return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	*out = new_stream(current(), !flags);
	return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream s) {
	ENTER(cuStreamSynchronize, NEED_CONTEXT);
	CUresult r = resolve(&s);
	if (r) return r;
	finish(s, s->queued);
	return s->ctx->lost;
}

CUresult cuStreamQuery(CUstream s) {
	ENTER(cuStreamQuery, NEED_CONTEXT);
	CUresult r = resolve(&s);
	return r ? r : poll_stream(s, s->queued, &s->polled);
}

CUresult cuCtxSynchronize(void) {
	ENTER(cuCtxSynchronize, NEED_CONTEXT);
	for (CUstream s = streams; s; s = s->next)
		if (s->ctx == current()) finish(s, s->queued);
	return current()->lost;
}

// Destroying a stream does not wait: its work stays pending.
CUresult cuStreamDestroy_v2(CUstream s) {
	ENTER(cuStreamDestroy_v2, NEED_CONTEXT);
	CUresult r = resolve(&s);
	if (r) return r;
	if (s == s->ctx->legacy) return refuse(CUDA_ERROR_INVALID_HANDLE, "it is the legacy stream");
	s->live = false;
	return CUDA_SUCCESS;
}

static void call_host(CUcontext ctx, const struct op *op) {
	(void)ctx;
	((CUhostFn)op->arguments[0])((void *)op->arguments[1]);
}

// The function runs under the fake's lock, so one that calls the driver hangs.
CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void *argument) {
	ENTER(cuLaunchHostFunc, NEED_CONTEXT);
	CUresult r = resolve(&s);
	if (r) return r;
	enqueue(s, (struct op){
			   .kind = OP_CALL, .call = call_host, .arguments = {(uintptr_t)function, (uintptr_t)argument}});
	return CUDA_SUCCESS;
}

// The fake has no graphs, so nothing is ever being captured.
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) {
	ENTER(cuStreamIsCapturing, NEED_CONTEXT);
	*status = CU_STREAM_CAPTURE_STATUS_NONE;
	return resolve(&s);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
	static __thread CUstreamCaptureMode own;
	ENTER(cuThreadExchangeStreamCaptureMode, NEED_INIT);
	if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED) return refuse(CUDA_ERROR_INVALID_VALUE, "bad mode");
	CUstreamCaptureMode old = own;
	own = *mode;
	*mode = old;
	return CUDA_SUCCESS;
}
