// Device memory and registered host memory.
//
// Device addresses lie in a window of the address space that is mapped with no
// access. Their bytes are at the same offset in one sparse memfd, which costs
// only the pages written and which another process could map.

#include "fake.h"

#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

// As on a GPU, allocations whose sizes are multiples of this are neighbours.
enum { ALIGNMENT = 512 };

static uintptr_t window;
static char *backing;

// A set holds disjoint ranges, by address.
static struct set {
	struct range *at;
	size_t count;
} allocations, registrations;

// seek returns the index of the first range that ends after address.
static size_t seek(const struct set *set, uintptr_t address) {
	size_t low = 0, high = set->count;
	while (low < high) {
		size_t middle = (low + high) / 2;
		if (set->at[middle].end > address)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

static struct range *overlap(const struct set *set, uintptr_t address, size_t size) {
	size_t i = seek(set, address);
	if (i == set->count) return NULL;
	struct range *r = &set->at[i];
	return r->start <= address || r->start - address < size ? r : NULL;
}

static void insert(struct set *set, struct range r) {
	size_t i = seek(set, r.start);
	set->at = must(realloc(set->at, (set->count + 1) * sizeof r));
	memmove(&set->at[i + 1], &set->at[i], (set->count++ - i) * sizeof r);
	set->at[i] = r;
}

static void erase(struct set *set, struct range *r) {
	memmove(r, r + 1, (size_t)(set->at + --set->count - r) * sizeof *r);
}

static uintptr_t round_up(uintptr_t n, uintptr_t unit) {
	return (n + unit - 1) / unit * unit;
}

static size_t window_size(void) {
	return (size_t)device_count * DEVICE_MEMORY;
}

static void open_window(void) {
	int fd = memfd_create("fake-cuda", MFD_CLOEXEC);
	if (fd < 0 || ftruncate(fd, (off_t)window_size())) must(NULL);
	backing = must(mmap(NULL, window_size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
	window = (uintptr_t)must(mmap(NULL, window_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	// A core dump would commit every page.
	madvise(backing, window_size(), MADV_DONTDUMP);
	close(fd);
}

bool is_device_address(uintptr_t address) {
	return window && address - window < window_size();
}

char *device_bytes(CUdeviceptr address, size_t size) {
	const struct range *r = overlap(&allocations, address, 1);
	return r && size <= r->end - address ? backing + (address - window) : NULL;
}

const struct range *registration(uintptr_t address, size_t size) {
	return overlap(&registrations, address, size);
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size) {
	ENTER(cuMemAlloc_v2, NEED_CONTEXT);
	if (!size) return refuse(CUDA_ERROR_INVALID_VALUE, "the size is 0");
	if (!window) open_window();

	uintptr_t start = window + (size_t)current()->device * DEVICE_MEMORY;
	uintptr_t limit = start + DEVICE_MEMORY;
	for (const struct range *r; size <= limit - start; start = round_up(r->end, ALIGNMENT)) {
		if ((r = overlap(&allocations, start, size))) continue;
		insert(&allocations, (struct range){start, start + size, current(), 0});
		*out = start;
		return CUDA_SUCCESS;
	}
	return CUDA_ERROR_OUT_OF_MEMORY;
}

static void free_allocation(struct range *r) {
	uintptr_t page = (uintptr_t)getpagesize();
	uintptr_t first = round_up(r->start, page), last = r->end / page * page;
	if (first < last) madvise(backing + (first - window), last - first, MADV_REMOVE);
	erase(&allocations, r);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
	ENTER(cuMemFree_v2, NEED_CONTEXT);
	struct range *r = overlap(&allocations, address, 1);
	if (!r || r->start != address) return refuse(CUDA_ERROR_INVALID_VALUE, "not an allocation");
	size_t size = r->end - r->start;
	char *bytes = device_bytes(address, size);
	if (has_pending_copy(bytes, size)) return fault(current(), "a copy of this memory is pending");
	finish_kernels(bytes, size);
	// The lock was let go meanwhile.
	if ((r = overlap(&allocations, address, 1))) free_allocation(r);
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
	ENTER(cuMemGetAddressRange_v2, NEED_CONTEXT);
	const struct range *r = overlap(&allocations, address, 1);
	if (!r) return CUDA_ERROR_NOT_FOUND;
	if (base) *base = r->start;
	if (size) *size = r->end - r->start;
	return CUDA_SUCCESS;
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
	if (size >= (size_t)2 << 30)
		return refuse(CUDA_ERROR_INVALID_VALUE, "some kernels cannot pin 2 GiB at once");
	if (registration(start, size))
		return refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "it overlaps a registration");
	if (!can_pin(start, size, !(flags & CU_MEMHOSTREGISTER_READ_ONLY)))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the memory is unmapped or read-only");
	insert(&registrations, (struct range){start, start + size, current(), flags});
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
	ENTER(cuMemHostUnregister, NEED_CONTEXT);
	struct range *r = overlap(&registrations, (uintptr_t)host, 1);
	if (!r || r->start != (uintptr_t)host)
		return refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "no registration starts here");
	if (has_pending_copy(host, r->end - r->start))
		return fault(current(), "a copy of this memory is pending");
	if (!can_pin(r->start, r->end - r->start, false))
		return fault(current(), "the memory was unmapped while registered");
	erase(&registrations, r);
	return CUDA_SUCCESS;
}

void drop_memory(CUcontext ctx) {
	for (size_t i = allocations.count; i-- > 0;)
		if (allocations.at[i].ctx == ctx) free_allocation(&allocations.at[i]);
	for (size_t i = registrations.count; i-- > 0;)
		if (registrations.at[i].ctx == ctx) erase(&registrations, &registrations.at[i]);
}
