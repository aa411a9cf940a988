// Events, within a process and across processes.

#include "fake.h"

struct CUevent_st {
	CUcontext ctx;
	bool live;
	bool polled;     // since the last record
	CUstream stream; // of this process's last record, or NULL
	uint64_t position;

	struct export *export; // of an interprocess event
	uint64_t record;       // the number of this process's last record
	bool imported;
	bool queued; // an op may point at the export, which so stays mapped

	CUevent next;
};

static CUevent events;

static CUevent new_event(struct export *export, bool imported) {
	CUevent e = must(malloc(sizeof *e));
	*e = (struct CUevent_st){
		.ctx = current(), .live = true, .export = export, .imported = imported, .next = events};
	return events = e;
}

static void forget(CUevent e) {
	e->live = false;
	if (e->imported && !e->queued) close_export(e->export);
}

void drop_events(CUcontext ctx) {
	for (CUevent e = events; e; e = e->next)
		if (e->ctx == ctx && e->live) forget(e);
}

static CUresult check_live(CUevent event) {
	for (CUevent e = events; e; e = e->next)
		if (e == event && e->live) return CUDA_SUCCESS;
	return refuse(CUDA_ERROR_INVALID_HANDLE, "not an event");
}

static CUresult check_event(CUevent e) {
	CUresult r = check_live(e);
	if (!r && e->export && e->export->gone)
		return refuse(CUDA_ERROR_INVALID_HANDLE, "the exporter has destroyed the event");
	return r;
}

// is_remote reports whether the latest record is another process's.
static bool is_remote(CUevent e) {
	return e->export && e->export->recorded != e->record;
}

CUresult cuEventCreate(CUevent *out, unsigned flags) {
	ENTER(cuEventCreate, NEED_CONTEXT);
	bool shared = flags & CU_EVENT_INTERPROCESS;
	if (flags > (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS) ||
	    (shared && !(flags & CU_EVENT_DISABLE_TIMING)))
		return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	*out = new_event(shared ? new_export() : NULL, false);
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent e, CUstream s) {
	ENTER(cuEventRecord, NEED_CONTEXT);
	CUresult r;
	if ((r = check_event(e)) || (r = resolve(&s))) return r;
	if (e->ctx != s->ctx) return refuse(CUDA_ERROR_INVALID_HANDLE, "another context's event");
	order_with_legacy(s);
	if (e->export) {
		e->record = ++e->export->recorded;
		e->queued = true;
		if (s->first)
			enqueue(s, (struct op){.kind = OP_SIGNAL, .export = e->export, .position = e->record});
		else
			e->export->fired = e->record;
	}
	e->stream = s;
	e->position = s->queued;
	e->polled = false;
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent e) {
	ENTER(cuEventQuery, NEED_CONTEXT);
	CUresult r = check_event(e);
	if (r) return r;
	if (is_remote(e)) {
		uint64_t record = e->export->recorded;
		return e->export->fired < record ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
	}
	return e->stream ? poll_stream(e->stream, e->position, &e->polled) : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent e) {
	ENTER(cuEventSynchronize, NEED_CONTEXT);
	CUresult r = check_event(e);
	if (r) return r;
	if (is_remote(e)) {
		for (uint64_t record = e->export->recorded; e->live && e->export->fired < record;)
			sleep_unlocked(POLL_NANOSECONDS);
	} else if (e->stream) {
		finish(e->stream, e->position);
	}
	return e->ctx->lost;
}

CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) {
	ENTER(cuStreamWaitEvent, NEED_CONTEXT);
	CUresult r;
	if ((r = check_event(e)) || (r = resolve(&s))) return r;
	if (flags) return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	if (is_remote(e)) {
		e->queued = true;
		enqueue(s, (struct op){.kind = OP_AWAIT, .export = e->export, .position = e->export->recorded});
	} else if (e->stream) {
		enqueue(s, (struct op){.kind = OP_WAIT, .other = e->stream, .position = e->position});
	}
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent e) {
	ENTER(cuEventDestroy_v2, NEED_CONTEXT);
	CUresult r = check_live(e);
	if (r) return r;
	if (e->export && !e->imported) e->export->gone = true;
	forget(e);
	return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *out, CUevent e) {
	ENTER(cuIpcGetEventHandle, NEED_CONTEXT);
	if (!has_ipc) return CUDA_ERROR_NOT_SUPPORTED;
	CUresult r = check_event(e);
	if (r) return r;
	if (!e->export || e->imported)
		return refuse(CUDA_ERROR_INVALID_HANDLE, "not an interprocess event of this process");
	write_handle(out->reserved, e->export);
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *out, CUipcEventHandle handle) {
	ENTER(cuIpcOpenEventHandle, NEED_CONTEXT);
	if (!has_ipc) return CUDA_ERROR_NOT_SUPPORTED;
	struct export *export;
	CUresult r = open_event_export(handle.reserved, &export);
	if (!r) *out = new_event(export, true);
	return r;
}
