// Events, and what lasts until they have fired.

#include "gpu.h"

// How often an event that no send waits for is looked at.
#define FIRST_POLL MILLISECOND
#define LAST_POLL (10 * MILLISECOND)

Marker *marker_take(Gpu *gpu, bool shared, tf_result *failure) {
	if (gpu->markers[shared].count) return gpu->markers[shared].at[--gpu->markers[shared].count];
	Marker *m = zeroed(sizeof *m);
	unsigned entered = gpu_enter(gpu);
	*failure = TF_CALL(cuEventCreate, &m->event, TF_EVENT_DISABLE_TIMING | (shared ? TF_EVENT_INTERPROCESS : 0));
	if (!failure->code && shared) *failure = TF_CALL(cuIpcGetEventHandle, &m->handle, m->event);
	if (failure->code && m->event) tf_cu.cuEventDestroy_v2(m->event);
	gpu_leave(entered);
	if (failure->code) {
		free(m);
		return NULL;
	}
	m->gpu = gpu;
	m->shared = shared;
	m->index = shared ? gpu->shared_count++ : 0;
	node_init(&m->watched);
	node_init(&m->lent);
	return m;
}

bool marker_borrow(Marker *m, Staging *s, uint64_t from, uint64_t to, uint64_t size) {
	Node *next = s->lent.next;
	for (; next != &s->lent; next = next->next) {
		const Marker *other = OWNER(next, Marker, lent);
		if (other->offset >= from + size) break;
		from = MAX(from, other->offset + other->size);
	}
	if (from + size > to) return false;
	m->staging = s;
	m->offset = from;
	m->size = size;
	link_before(next, &m->lent);
	s->lent_count++;
	return true;
}

tf_result marker_record(Marker *m, tf_stream stream, tf_result earlier) {
	m->next_poll = m->recorded_at = now();
	tf_result r = TF_CALL(cuEventRecord, m->event, stream);
	// An event that was not recorded counts as done, as with a stream of another GPU.
	if (r.code) tf_cu.cuStreamSynchronize(stream);
	return earlier.code ? earlier : r;
}

tf_result marker_poll(Marker *m) {
	unsigned entered = gpu_enter(m->gpu);
	tf_result r = TF_CALL(cuEventQuery, m->event);
	gpu_leave(entered);
	m->fired = r.code != TF_NOT_READY;
	return m->fired ? r : (tf_result){0};
}

void marker_recycle(Marker *m) {
	Gpu *gpu = m->gpu;
	if (m->snapshot) { // all that reads it has been queued on this stream
		unsigned entered = gpu_enter(gpu);
		tf_cu.cuMemFreeAsync(m->snapshot, gpu->own);
		tf_cu.cuStreamQuery(gpu->own); // so that the driver submits it
		gpu_leave(entered);
		gpu->snapshot_bytes -= m->snapshot_size;
	}
	pthread_mutex_lock(&gpu->pooling);
	while (m->tables.count) {
		JobTable table = m->tables.at[--m->tables.count];
		PUSH(gpu->tables, table);
	}
	pthread_mutex_unlock(&gpu->pooling);
	while (m->heap.count) free(m->heap.at[--m->heap.count]);
	if (m->staging) m->staging->lent_count--;
	unlink_node(&m->lent);
	unlink_node(&m->watched);
	drop_later(m->keep);
	m->keep = NULL;
	m->staging = NULL;
	m->snapshot = 0;
	m->fired = m->looped = false;
	PUSH(gpu->markers[m->shared], m);
}

void marker_leave(Marker *m, Connection *c) {
	if (m && m->fired) {
		marker_recycle(m);
	} else if (m) {
		link_before(&c->markers, &m->watched);
		schedule(c, m->next_poll = after(FIRST_POLL));
	}
}

void poll_markers(Connection *c) {
	int64_t time = linked(&c->markers) ? now() : 0;
	EACH(Marker, m, &c->markers, watched) {
		if (time >= m->next_poll) {
			marker_poll(m);
			m->next_poll = time + MIN(MAX((time - m->recorded_at) / 2, FIRST_POLL), LAST_POLL);
		}
		if (!m->fired) {
			schedule(c, m->next_poll);
			continue;
		}
		marker_recycle(m);
		if (c->failure) notify_background(c);
	}
}
