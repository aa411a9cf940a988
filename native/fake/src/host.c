// Pinned host memory.

#include "fake.h"

#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

// A GPU that cannot use the host's address of registered memory finds it this
// much higher.
#define ALIAS ((uintptr_t)1 << 56)

static struct set registrations;

const struct range *registration(uintptr_t address, size_t size) {
	return overlap(&registrations, address, size);
}

static uintptr_t alias_of(const struct range *r) {
	return r->kind == REGISTERED && !host_pointers ? ALIAS : 0;
}

struct range mapped_host(CUdeviceptr address) {
	const struct range *r = registration(address & ~ALIAS, 1);
	if (!r || !(r->flags & CU_MEMHOSTREGISTER_DEVICEMAP) || (address & ALIAS) != alias_of(r))
		return (struct range){0};
	struct range mapped = *r;
	mapped.start += alias_of(r), mapped.end += alias_of(r);
	return mapped;
}

static void pin(void *host, size_t size, unsigned kind, unsigned flags) {
	uintptr_t start = (uintptr_t)host;
	insert(&registrations,
	       (struct range){start, start + size, current(), kind, .bytes = host, .flags = flags});
}

static void forget(struct range *r) {
	if (r->kind == HOST_ALLOCATED) munmap(r->bytes, r->end - r->start);
	erase(&registrations, r);
}

// can_pin faults the pages in, as pinning does. Before Linux 5.14 it can only
// tell that they are mapped.
static bool can_pin(uintptr_t start, size_t size, bool writable) {
	uintptr_t slack = start % (uintptr_t)getpagesize();
	void *first = (void *)(start - slack);
	if (writable && !madvise(first, 0, MADV_POPULATE_WRITE))
		return !madvise(first, size + slack, MADV_POPULATE_WRITE);
	return !msync(first, size + slack, MS_ASYNC);
}

CUresult cuMemHostRegister_v2(void *host, size_t size, unsigned flags) {
	ENTER(cuMemHostRegister_v2, NEED_CONTEXT);
	uintptr_t start = (uintptr_t)host;
	unsigned known = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
			 CU_MEMHOSTREGISTER_READ_ONLY;
	if (!size || flags & ~known) return refuse(CUDA_ERROR_INVALID_VALUE, "bad size or flags");
	if (flags & CU_MEMHOSTREGISTER_READ_ONLY && !read_only_pins)
		return refuse(CUDA_ERROR_NOT_SUPPORTED, "this GPU cannot register memory read-only");
	if (size >= (size_t)2 << 30)
		return refuse(CUDA_ERROR_INVALID_VALUE, "some kernels cannot pin 2 GiB at once");
	if (registration(start, size))
		return refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "it overlaps a registration");
	if (!can_pin(start, size, !(flags & CU_MEMHOSTREGISTER_READ_ONLY)))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the memory is unmapped or read-only");
	pin(host, size, REGISTERED, flags);
	return CUDA_SUCCESS;
}

static CUresult unpin(struct range *r) {
	if (has_pending_copy(r->bytes, r->end - r->start))
		return fault(current(), "a copy of this memory is pending");
	if (!can_pin(r->start, r->end - r->start, false))
		return fault(current(), "the memory was unmapped while registered");
	forget(r);
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
	ENTER(cuMemHostUnregister, NEED_CONTEXT);
	struct range *r = starting_at(&registrations, (uintptr_t)host);
	if (!r || r->kind != REGISTERED)
		return refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "no registration starts here");
	return unpin(r);
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags) {
	ENTER(cuMemHostAlloc, NEED_CONTEXT);
	if (!size || flags & ~(unsigned)(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP))
		return refuse(CUDA_ERROR_INVALID_VALUE, "bad size or flags");
	void *host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (host == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
	pin(*out = host, size, HOST_ALLOCATED, flags);
	return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *host) {
	ENTER(cuMemFreeHost, NEED_CONTEXT);
	struct range *r = starting_at(&registrations, (uintptr_t)host);
	if (!r || r->kind != HOST_ALLOCATED)
		return refuse(CUDA_ERROR_INVALID_VALUE, "cuMemHostAlloc did not return this");
	return unpin(r);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *out, void *host, unsigned flags) {
	ENTER(cuMemHostGetDevicePointer_v2, NEED_CONTEXT);
	const struct range *r = registration((uintptr_t)host, 1);
	if (flags || !r || !(r->flags & CU_MEMHOSTREGISTER_DEVICEMAP))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the memory is not pinned with DEVICEMAP");
	*out = (uintptr_t)host + alias_of(r);
	return CUDA_SUCCESS;
}

void drop_host_memory(CUcontext ctx) {
	for (size_t i = registrations.count; i-- > 0;)
		if (registrations.at[i].ctx == ctx) forget(&registrations.at[i]);
}
