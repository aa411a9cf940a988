// Copies from the arena to a GPU.
//
// A segment is pinned in the background at its first upload, under a second address, so
// that no view and no copy in flight is affected. Until then, and if it cannot be, its
// bytes are relayed.

#include "gpu.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

// Some kernels cannot pin 2 GiB at once. No copy may span two registrations.
#define REGISTRATION (1024 * MIB)

typedef struct Pin {
	Gpu *gpu;
	Mapping *mapping;
	_Atomic Making state;
	tf_result failure;
	char *at;
	size_t size, registered;
} Pin;

static void unregister_all(Pin *p) {
	unsigned entered = gpu_enter(p->gpu);
	for (size_t done = 0; done < p->registered; done += REGISTRATION)
		tf_cu.cuMemHostUnregister(p->at + done); // it fails only if the context is lost
	gpu_leave(entered);
	if (p->at) munmap(p->at, p->size);
	p->at = NULL;
	p->registered = 0;
}

static void unpin(Pin *p) {
	unregister_all(p);
	free(p);
}

// Many GPUs cannot register memory read-only. For those it is writable while it is registered.
static tf_result register_all(Pin *p) {
	bool read_only = p->gpu->properties.can_register_read_only;
	void *alias = mremap(p->mapping->at, 0, p->size, MREMAP_MAYMOVE);
	if (alias == MAP_FAILED) return (tf_result){TF_NOT_SUPPORTED, "mremap", 0};
	p->at = alias;
	madvise(p->at, p->size, MADV_DONTFORK);
	if (!read_only && mprotect(p->at, p->size, PROT_READ | PROT_WRITE))
		return (tf_result){TF_NOT_SUPPORTED, "mprotect", 0};

	unsigned flags = TF_REGISTER_PORTABLE | TF_REGISTER_MAPPED | (read_only ? TF_REGISTER_READ_ONLY : 0);
	unsigned entered = gpu_enter(p->gpu);
	tf_result r = {0};
	while (!r.code && p->registered < p->size) {
		size_t size = MIN(p->size - p->registered, REGISTRATION);
		r = TF_CALL(cuMemHostRegister_v2, p->at + p->registered, size, flags);
		if (!r.code) p->registered += size;
	}
	gpu_leave(entered);
	mprotect(p->at, p->size, PROT_READ);
	return r;
}

static void *pin(void *argument) {
	Pin *p = argument;
	p->failure = register_all(p);
	if (p->failure.code) unregister_all(p);
	p->state = p->failure.code ? FAILED : READY;
	mapping_release(p->mapping);
	return NULL;
}

// pin_of returns a mapping's pin, if it is ready. Pinning a spill file would keep it in memory.
static const Pin *pin_of(Mapping *m, Gpu *gpu, Connection *c) {
	if (m->spilled || m->forks != forks) return NULL;
	if (!m->pin) {
		m->pin = zeroed(sizeof(Pin));
		*m->pin = (Pin){.gpu = gpu, .mapping = mapping_retain(m), .state = MAKING, .size = m->size};
		m->unpin = unpin;
		if (!in_background(pin, m->pin)) pin(m->pin);
	}
	Making state = m->pin->state;
	if (state == FAILED) {
		PyObject *why = explain(m->pin->failure);
		note(c, "it could not pin the arena, so its copies are slower: %U", why);
		Py_DECREF(why);
	}
	return state == READY ? m->pin : NULL;
}

void upload_add(Upload *u, Connection *c, Mapping *mapping, Piece piece) {
	const Pin *p = pin_of(mapping, u->gpu, c);
	if (!p || (piece.pattern && !u->gpu->properties.can_use_host_pointer)) return add_piece(&u->relayed, piece);
	while (piece.size) {
		uint64_t offset = piece.dense - (uintptr_t)mapping->at;
		Piece part = cut_piece(piece, 0, MIN(piece.size, REGISTRATION - offset % REGISTRATION));
		part.dense = (uintptr_t)p->at + offset;
		if (offset % REGISTRATION)
			add_piece(&u->direct, part);
		else
			PUSH(u->direct, part); // it must not join the copy before it
		piece = cut_piece(piece, part.size, piece.size - part.size);
	}
}

// poll_for waits some milliseconds at most. It needs no GIL.
static tf_result poll_for(Marker *m) {
	tf_result r;
	for (int64_t until = after(20 * MILLISECOND); r = marker_poll(m), !m->fired && now() < until;) {
		if (now() - m->recorded_at < 10 * MILLISECOND)
			sched_yield();
		else
			usleep(200);
	}
	return r;
}

bool upload_run(Upload *u, Connection *c, const Inspection *in, bool wait) {
	tf_stream stream;
	if (!gpu_stream(u->gpu, in->stream, &stream)) return false;
	tf_result r = {0};
	Marker *m = marker_take(u->gpu, false, &r);
	if (!m) return check_driver(r);
	m->keep = PyTuple_Pack(2, in->owners, in->gpu_owners);
	check_alloc(m->keep);

	Py_BEGIN_ALLOW_THREADS
	unsigned entered = gpu_enter(u->gpu);
	if (u->direct.count) r = enqueue(m, stream, &u->direct, SCATTER, REGISTERED);
	if (!r.code && u->relayed.count) r = relay(m, stream, &u->relayed, SCATTER);
	r = marker_record(m, stream, r); // even after a failure, some copies may be in flight
	gpu_leave(entered);
	Py_END_ALLOW_THREADS
	note_looping(c, m);

	bool interrupted = false;
	while (wait && !r.code && !m->fired && !(interrupted = PyErr_CheckSignals())) {
		Py_BEGIN_ALLOW_THREADS
		r = poll_for(m);
		Py_END_ALLOW_THREADS
	}
	marker_leave(m, c);
	return !interrupted && check_driver(r);
}

void upload_free(Upload *u) {
	CLEAR(u->direct);
	CLEAR(u->relayed);
}
