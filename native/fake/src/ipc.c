// Handles, and memory across processes.
//
// A process lists its exports in a memfd. A handle names that file and the one
// that holds the device's bytes, and an importer opens both through /proc. Its
// mappings keep them when the exporter has died.

#include "fake.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// Exports are never reused, so a stale handle is always caught.
enum { MAX_EXPORTS = 1 << 20 };
#define EXPORTS_SIZE ((off_t)(MAX_EXPORTS * sizeof(struct export)))

static struct export *exports;
static size_t export_count;
static int exports_fd;

// Like a real handle, it has zero bytes in it, and counts to its last byte.
struct handle {
	char magic[8];
	int pid, exports_fd, memory_fd, index;
	char unused[32];
	uint64_t id;
};
_Static_assert(sizeof(struct handle) == 64, "struct handle");

static const char magic[8] = "\0fakeIPC";

struct export *new_export(void) {
	if (!exports) {
		exports_fd = memfd_create("fake-cuda-exports", MFD_CLOEXEC);
		if (exports_fd < 0 || ftruncate(exports_fd, EXPORTS_SIZE)) must(NULL);
		exports = must(mmap(NULL, EXPORTS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, exports_fd, 0));
	}
	if (export_count == MAX_EXPORTS) must(NULL);
	exports[export_count].id = random_number();
	return &exports[export_count++];
}

void write_handle(char out[64], const struct export *export) {
	struct handle h = {.pid = getpid(), .exports_fd = exports_fd, .memory_fd = export->size ? memory_fd : 0,
			   .index = (int)(export - exports), .id = export->id};
	memcpy(h.magic, magic, sizeof magic);
	memcpy(out, &h, sizeof h);
}

// map_remote maps part of a memfd that another process has open, or returns NULL.
static void *map_remote(int pid, int remote_fd, uint64_t offset, size_t size) {
	static const char ours[] = "/memfd:fake-cuda";
	char path[64], target[sizeof ours - 1];
	snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, remote_fd);
	if (readlink(path, target, sizeof target) != sizeof target || memcmp(target, ours, sizeof target))
		return NULL;
	int fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0) return NULL;
	size_t slack = offset % (size_t)getpagesize();
	struct stat file;
	char *mapped = MAP_FAILED;
	if (!fstat(fd, &file) && offset + size <= (uint64_t)file.st_size)
		mapped = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)(offset - slack));
	close(fd);
	return mapped == MAP_FAILED ? NULL : mapped + slack;
}

static void unmap_remote(void *bytes, size_t size) {
	size_t slack = (uintptr_t)bytes % (size_t)getpagesize();
	munmap((char *)bytes - slack, size + slack);
}

void close_export(struct export *export) {
	unmap_remote(export, sizeof *export);
}

static CUresult open_export(const struct handle *h, bool memory, struct export **out) {
	if (memcmp(h->magic, magic, sizeof magic) || h->index < 0)
		return refuse(CUDA_ERROR_INVALID_VALUE, "not a handle");
	if (h->pid == getpid()) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this process is the exporter");
	struct export *e = map_remote(h->pid, h->exports_fd, (uint64_t)h->index * sizeof *e, sizeof *e);
	if (e && e->id == h->id && !e->gone && memory == (e->size > 0)) {
		*out = e;
		return CUDA_SUCCESS;
	}
	if (e) close_export(e);
	return refuse(CUDA_ERROR_INVALID_HANDLE, "the handle is stale, or of another kind");
}

CUresult open_event_export(const char handle[64], struct export **out) {
	struct handle h;
	memcpy(&h, handle, sizeof h);
	return open_export(&h, false, out);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address) {
	ENTER(cuIpcGetMemHandle, NEED_CONTEXT);
	if (!has_ipc) return CUDA_ERROR_NOT_SUPPORTED;
	struct range *r = allocation(address, 1);
	if (!r || r->kind != PLAIN) return refuse(CUDA_ERROR_INVALID_VALUE, "not memory from cuMemAlloc");
	if (!r->export) {
		r->export = new_export();
		r->export->offset = file_offset(r);
		r->export->size = r->end - r->start;
		r->export->account = r->account;
		r->export->device = physical[r->ctx->device];
	}
	write_handle(out->reserved, r->export);
	return CUDA_SUCCESS;
}

// is_mapped reports whether an import has any of the addresses that an export
// has in its exporter.
static bool is_mapped(int exporter, const struct export *e) {
	for (size_t i = 0; i < allocations.count; i++) {
		const struct range *r = &allocations.at[i];
		if (r->kind == IMPORTED && r->exporter == exporter && r->export->offset < e->offset + e->size &&
		    e->offset < r->export->offset + r->export->size)
			return true;
	}
	return false;
}

static CUresult import(CUdeviceptr *out, const struct handle *h, struct export *e) {
	if (e->device != physical[current()->device])
		return refuse(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "the memory is on another GPU");
	if (is_mapped(h->pid, e))
		return refuse(CUDA_ERROR_ALREADY_MAPPED, "what the exporter had there before is still open");
	uintptr_t start = import_address(e->size);
	if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
	char *bytes = map_remote(h->pid, h->memory_fd, e->offset, e->size);
	if (!bytes) return refuse(CUDA_ERROR_INVALID_HANDLE, "the exporter has ended");
	struct range r = {start, start + e->size, current(), IMPORTED, .bytes = bytes,
			  .account = e->account, .export = e, .opens = 1, .exporter = h->pid};
	charge(&r);
	insert(&allocations, r);
	*out = start;
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags) {
	ENTER(cuIpcOpenMemHandle_v2, NEED_CONTEXT);
	if (!has_ipc) return CUDA_ERROR_NOT_SUPPORTED;
	if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return refuse(CUDA_ERROR_INVALID_VALUE, "bad flags");
	struct handle h;
	memcpy(&h, &handle, sizeof h);
	for (size_t i = 0; i < allocations.count; i++) {
		struct range *r = &allocations.at[i];
		if (r->kind == IMPORTED && r->ctx == current() && r->export->id == h.id && !r->export->gone) {
			r->opens++;
			*out = r->start;
			return CUDA_SUCCESS;
		}
	}
	struct export *e;
	CUresult r = open_export(&h, true, &e);
	if (!r && (r = import(out, &h, e))) close_export(e);
	return r;
}

void close_import(const struct range *r) {
	unmap_remote(r->bytes, r->end - r->start);
	close_export(r->export);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
	ENTER(cuIpcCloseMemHandle, NEED_CONTEXT);
	if (!has_ipc) return CUDA_ERROR_NOT_SUPPORTED;
	struct range *r = starting_at(&allocations, address);
	if (!r || r->kind != IMPORTED) return refuse(CUDA_ERROR_INVALID_VALUE, "no import starts here");
	if (r->opens == 1) return free_allocation(r);
	r->opens--;
	return CUDA_SUCCESS;
}
