// Device memory.
//
// Device addresses lie in a window of the address space that is mapped with no
// access: first each GPU's own memory, then the imports. The bytes of the former
// are at the same offset in one sparse memfd, which costs only the pages written
// and which importers map.

#include "fake.h"

#include <sys/mman.h>
#include <unistd.h>

// As on a GPU, allocations whose sizes are multiples of this are neighbours.
enum { ALIGNMENT = 512 };

struct set allocations;
int memory_fd;

static uintptr_t window;
static char *backing;

static uintptr_t round_up(uintptr_t n, uintptr_t unit) {
	return (n + unit - 1) / unit * unit;
}

static size_t own_size(void) {
	return (size_t)device_count * DEVICE_MEMORY;
}

static void open_window(void) {
	memory_fd = memfd_create("fake-cuda", MFD_CLOEXEC);
	if (memory_fd < 0 || ftruncate(memory_fd, (off_t)own_size())) must(NULL);
	backing = must(mmap(NULL, own_size(), PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0));
	window = (uintptr_t)must(mmap(NULL, 2 * own_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	// A core dump would commit every page.
	madvise(backing, own_size(), MADV_DONTDUMP);
}

bool is_device_address(uintptr_t address) {
	return window && address - window < 2 * own_size();
}

struct range *allocation(CUdeviceptr address, size_t size) {
	struct range *r = overlap(&allocations, address, 1);
	return r && size <= r->end - address ? r : NULL;
}

char *device_bytes(CUdeviceptr address, size_t size) {
	const struct range *r = allocation(address, size);
	return r ? r->bytes + (address - r->start) : NULL;
}

uint64_t file_offset(const struct range *r) {
	return r->start - window;
}

// first_fit returns free addresses of the current GPU in the half of the window
// that starts at offset, or 0.
static uintptr_t first_fit(size_t offset, size_t size) {
	if (!window) open_window();
	uintptr_t start = window + offset + (size_t)current()->device * DEVICE_MEMORY;
	uintptr_t limit = start + DEVICE_MEMORY;
	for (const struct range *r; size <= limit - start; start = round_up(r->end, ALIGNMENT))
		if (!(r = overlap(&allocations, start, size))) return start;
	return 0;
}

uintptr_t import_address(size_t size) {
	return first_fit(own_size(), size);
}

static CUresult allocate(CUdeviceptr *out, size_t size, unsigned kind) {
	if (!size) return refuse(CUDA_ERROR_INVALID_VALUE, "the size is 0");
	uintptr_t start = first_fit(0, size);
	if (!start || bytes_in_use(physical[current()->device]) + size > DEVICE_MEMORY)
		return CUDA_ERROR_OUT_OF_MEMORY;
	struct range r = {start, start + size, current(), kind, .bytes = backing + (start - window),
			  .account = new_account(physical[current()->device])};
	charge(&r);
	insert(&allocations, r);
	*out = start;
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size) {
	ENTER(cuMemAlloc_v2, NEED_CONTEXT);
	return allocate(out, size, PLAIN);
}

CUresult cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream s) {
	ENTER(cuMemAllocAsync, NEED_CONTEXT);
	CUresult r = resolve(&s);
	return r ? r : allocate(out, size, POOLED);
}

// forget leaves the bytes to importers if the export is still good.
static void forget(struct range *r) {
	uintptr_t page = (uintptr_t)getpagesize();
	uintptr_t first = round_up(r->start, page), last = r->end / page * page;
	if (r->kind == IMPORTED)
		close_import(r);
	else if (first < last && (!r->export || r->export->gone))
		madvise(backing + (first - window), last - first, MADV_REMOVE);
	discharge(r);
	erase(&allocations, r);
}

CUresult free_allocation(struct range *r) {
	if (has_pending_copy(r->bytes, r->end - r->start))
		return fault(r->ctx, "a copy of this memory is pending");
	if (r->export && r->kind != IMPORTED) r->export->gone = true;
	forget(r);
	return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
	ENTER(cuMemFree_v2, NEED_CONTEXT);
	struct range *r = starting_at(&allocations, address);
	if (!r || r->kind == IMPORTED)
		return refuse(CUDA_ERROR_INVALID_VALUE, "not an allocation of this process");
	if (!has_pending_copy(r->bytes, r->end - r->start)) finish_kernels(r->bytes, r->end - r->start);
	// The lock was let go meanwhile.
	r = starting_at(&allocations, address);
	return r ? free_allocation(r) : CUDA_SUCCESS;
}

static void free_in_turn(CUcontext ctx, const struct op *op) {
	struct range *r = starting_at(&allocations, op->arguments[0]);
	if (r && r->buffer_id == op->arguments[1])
		free_allocation(r);
	else
		fault(ctx, "memory was freed twice");
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream s) {
	ENTER(cuMemFreeAsync, NEED_CONTEXT);
	CUresult error = resolve(&s);
	if (error) return error;
	const struct range *r = starting_at(&allocations, address);
	if (!r || r->kind != POOLED)
		return refuse(CUDA_ERROR_INVALID_VALUE, "cuMemAllocAsync did not return this");
	enqueue(s, (struct op){.kind = OP_CALL, .call = free_in_turn, .arguments = {address, r->buffer_id}});
	return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
	ENTER(cuMemGetInfo_v2, NEED_CONTEXT);
	size_t used = bytes_in_use(physical[current()->device]);
	*available = used < DEVICE_MEMORY ? DEVICE_MEMORY - used : 0;
	*total = DEVICE_MEMORY;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
	ENTER(cuMemGetAddressRange_v2, NEED_CONTEXT);
	const struct range *r = allocation(address, 1);
	if (!r) return CUDA_ERROR_NOT_FOUND;
	if (base) *base = r->start;
	if (size) *size = r->end - r->start;
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
	ENTER(cuPointerGetAttribute, NEED_INIT);
	const struct range *r = is_device_address(address) ? allocation(address, 1) : registration(address, 1);
	if (!r) return CUDA_ERROR_INVALID_VALUE;
	switch ((int)attribute) {
	case CU_POINTER_ATTRIBUTE_BUFFER_ID:
		*(unsigned long long *)out = r->buffer_id;
		return CUDA_SUCCESS;
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		*(int *)out = r->ctx->device;
		return CUDA_SUCCESS;
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		*(int *)out = r->kind == PLAIN;
		return CUDA_SUCCESS;
	}
	return refuse(CUDA_ERROR_INVALID_VALUE, "the fake does not know this attribute");
}

void drop_memory(CUcontext ctx) {
	for (size_t i = allocations.count; i-- > 0;)
		if (allocations.at[i].ctx == ctx) forget(&allocations.at[i]);
}
