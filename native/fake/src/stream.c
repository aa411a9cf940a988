// Streams and events.
//
// Work is done as late as the API allows: when a caller is told that it has
// ended, and only as much as that answer implies. Handles are never freed, so
// the use of a destroyed one is always caught.

#include "fake.h"

#include <time.h>

struct CUstream_st {
	CUcontext ctx;
	bool live;
	bool blocking; // ordered with the legacy stream
	struct op *first, *last;
	uint64_t queued, done;
	CUstream next;
};

struct CUevent_st {
	CUcontext ctx;
	bool live;
	bool polled;     // since the last record
	CUstream stream; // NULL until recorded
	uint64_t position;
	CUevent next;
};

static CUstream streams;
static CUevent events;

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
}

// order_with_legacy makes s's next work wait as the legacy stream's rules say.
static void order_with_legacy(CUstream s) {
	CUstream legacy = s->ctx->legacy;
	for (CUstream other = streams; other; other = other->next) {
		bool ordered = s == legacy ? other->blocking : s->blocking && other == legacy;
		if (ordered && other->ctx == s->ctx && other->first)
			append(s, (struct op){.kind = OP_WAIT, .other = other, .position = other->queued});
	}
}

void enqueue(CUstream s, struct op op) {
	order_with_legacy(s);
	append(s, op);
}

static void pop(CUstream s) {
	struct op *op = s->first;
	s->first = op->next;
	s->done++;
	free(op->early);
	free(op);
}

// advance does s's ops up to position. If one of them has yet to end, it stops
// there and returns how long that will take.
static uint64_t advance(CUstream s, uint64_t position) {
	while (s->done < position) {
		struct op *op = s->first;
		uint64_t time = now();
		if (op->ends_at > time) return op->ends_at - time;
		switch (op->kind) {
		case OP_COPY:
			memcpy(op->dst, op->early ? op->early : op->src, op->size);
			break;
		case OP_FILL:
			if (op->size) memset(op->dst, op->value, op->size);
			break;
		case OP_WAIT:
			if ((time = advance(op->other, op->position))) return time;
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

static void finish(CUstream s) {
	uint64_t position = s->queued;
	for (uint64_t left; (left = advance(s, position));) sleep_unlocked(left);
}

static bool touches(const char *a, size_t a_size, const char *b, size_t b_size) {
	return a && (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

static bool uses(CUstream s, unsigned kind, const char *bytes, size_t size) {
	for (struct op *op = s->first; op; op = op->next)
		if (op->kind == kind &&
		    (touches(op->dst, op->size, bytes, size) || touches(op->src, op->size, bytes, size)))
			return true;
	return false;
}

bool has_pending_copy(const char *bytes, size_t size) {
	for (CUstream s = streams; s; s = s->next)
		if (uses(s, OP_COPY, bytes, size)) return true;
	return false;
}

void finish_kernels(const char *bytes, size_t size) {
	for (CUstream s = streams; s; s = s->next)
		if (uses(s, OP_FILL, bytes, size)) finish(s);
}

void drop_work(CUcontext ctx) {
	for (CUstream s = streams; s; s = s->next)
		while (s->ctx == ctx && s->first) pop(s);
}

void drop_streams(CUcontext ctx) {
	drop_work(ctx);
	for (CUstream s = streams; s; s = s->next)
		if (s->ctx == ctx) s->live = false;
	for (CUevent e = events; e; e = e->next)
		if (e->ctx == ctx) e->live = false;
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
	finish(s);
	return s->ctx->lost;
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

static CUresult check_event(CUevent event) {
	for (CUevent e = events; e; e = e->next)
		if (e == event && e->live) return CUDA_SUCCESS;
	return refuse(CUDA_ERROR_INVALID_HANDLE, "not an event");
}

CUresult cuEventCreate(CUevent *out, unsigned flags) {
	ENTER(cuEventCreate, NEED_CONTEXT);
	if (flags > (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
		return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	CUevent e = must(malloc(sizeof *e));
	*e = (struct CUevent_st){.ctx = current(), .live = true, .next = events};
	*out = events = e;
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent e, CUstream s) {
	ENTER(cuEventRecord, NEED_CONTEXT);
	CUresult r;
	if ((r = check_event(e)) || (r = resolve(&s))) return r;
	if (e->ctx != s->ctx) return refuse(CUDA_ERROR_INVALID_HANDLE, "another context's event");
	order_with_legacy(s);
	e->stream = s;
	e->position = s->queued;
	e->polled = false;
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent e) {
	ENTER(cuEventQuery, NEED_CONTEXT);
	CUresult r = check_event(e);
	if (r || !e->stream || e->stream->done >= e->position) return r;
	// However quick the work, one poll is never enough.
	bool first = !e->polled;
	e->polled = true;
	return first || advance(e->stream, e->position) ? CUDA_ERROR_NOT_READY : e->ctx->lost;
}

CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) {
	ENTER(cuStreamWaitEvent, NEED_CONTEXT);
	CUresult r;
	if ((r = check_event(e)) || (r = resolve(&s))) return r;
	if (flags) return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	if (e->stream)
		enqueue(s, (struct op){.kind = OP_WAIT, .other = e->stream, .position = e->position});
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent e) {
	ENTER(cuEventDestroy_v2, NEED_CONTEXT);
	CUresult r = check_event(e);
	if (!r) e->live = false;
	return r;
}
