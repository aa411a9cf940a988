// Loading the driver, and the wrappers that make one call each.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "native.h"

struct tf_driver tf_cu;
unsigned tf_copy_flags;

bool tf_load(const char **problem, const char **missing) {
	// dlerror's text belongs to this thread, which the caller may leave.
	static char message[512];

	// The library is never closed: the driver keeps threads of its own.
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library) {
		snprintf(message, sizeof message, "%s", dlerror());
		*problem = message;
		return false;
	}

#define RESOLVE(name, parameters) tf_cu.name = (tf_code(*) parameters)dlsym(library, #name);
#define REQUIRE(name, parameters) \
	RESOLVE(name, parameters) \
	if (!tf_cu.name) { \
		*missing = #name; \
		return false; \
	}
	TF_REQUIRED(REQUIRE)
	TF_SINCE_12_8(RESOLVE)
	TF_SINCE_13_0(RESOLVE)

	// Without the hint, the driver may copy on cores that the model needs.
	const char *overlap = getenv("TENSORFERRY_COPY_OVERLAP");
	tf_copy_flags = overlap && !strcmp(overlap, "0") ? 0 : TF_OVERLAP_WITH_COMPUTE;
	return true;
}

const char *tf_error_name(tf_code code) {
	const char *name = NULL;
	return tf_cu.cuGetErrorName(code, &name) ? NULL : name;
}

static bool is_sticky(tf_code code) {
#define OR_EQUAL(name, value) || code == value
	return false TF_STICKY_ERRORS(OR_EQUAL);
}

bool tf_has_batch(void) {
	return tf_cu.cuMemcpyBatchAsync_v2 || tf_cu.cuMemcpyBatchAsync;
}

static tf_result with_value(tf_result r, uint64_t value) {
	r.value = value;
	return r;
}

tf_result tf_init(void) {
	int count = 0;
	tf_result r = TF_CALL(cuInit, 0);
	if (!r.code) r = TF_CALL(cuDeviceGetCount, &count);
	return with_value(r, (uint64_t)count);
}

tf_result tf_describe(int ordinal, tf_properties *out) {
	tf_result r = TF_CALL(cuDeviceGet, &out->device, ordinal);
	int device = out->device;
	if (!r.code) r = TF_CALL(cuDriverGetVersion, &out->driver_version);
	if (!r.code) r = TF_CALL(cuDeviceGetName, out->name, sizeof out->name - 1, device);
	if (!r.code) r = TF_CALL(cuDeviceGetUuid_v2, (struct CUuuid_st *)&out->uuid, device);
	if (!r.code) r = TF_CALL(cuDeviceTotalMem_v2, &out->memory, device);
	if (!r.code)
		r = TF_CALL(cuDeviceGetAttribute, &out->can_use_host_pointer, TF_CAN_USE_HOST_POINTER, device);
	if (!r.code) r = TF_CALL(cuDeviceGetAttribute, &out->compute_mode, TF_COMPUTE_MODE, device);
	if (!r.code)
		r = TF_CALL(cuDeviceGetAttribute, &out->can_register_read_only, TF_CAN_REGISTER_READ_ONLY, device);
	if (r.code) return r;

	// These two are optional. The attribute came with CUDA 12.2.
	if (tf_cu.cuDeviceGetAttribute(&out->numa_node, TF_HOST_NUMA_ID, device)) out->numa_node = -1;
	if (tf_cu.cuDeviceGetPCIBusId(out->pci_bus_id, sizeof out->pci_bus_id - 1, device)) *out->pci_bus_id = 0;
	return r;
}

tf_result tf_retain(int device) {
	tf_context ctx = NULL;
	tf_result r = TF_CALL(cuDevicePrimaryCtxRetain, &ctx, device);
	return with_value(r, (uintptr_t)ctx);
}

tf_result tf_release(int device) {
	return TF_CALL(cuDevicePrimaryCtxRelease_v2, device);
}

// IN_CONTEXT is TF_CALL with ctx current.
#define IN_CONTEXT(ctx, name, ...) \
	({ \
		tf_result result = tf_enter(ctx); \
		if (!result.code) { \
			result = TF_CALL(name, __VA_ARGS__); \
			tf_leave(); \
		} \
		result; \
	})

tf_result tf_alloc(uintptr_t ctx, size_t size) {
	tf_ptr ptr = 0;
	tf_result r = IN_CONTEXT(ctx, cuMemAlloc_v2, &ptr, size);
	return with_value(r, ptr);
}

tf_result tf_free(uintptr_t ctx, tf_ptr ptr) {
	return IN_CONTEXT(ctx, cuMemFree_v2, ptr);
}

tf_result tf_host_alloc(uintptr_t ctx, size_t size, void **host) {
	return IN_CONTEXT(ctx, cuMemHostAlloc, host, size, TF_HOST_ALLOC_PORTABLE | TF_HOST_ALLOC_MAPPED);
}

tf_result tf_host_free(uintptr_t ctx, void *host) {
	return IN_CONTEXT(ctx, cuMemFreeHost, host);
}

tf_result tf_host_address(uintptr_t ctx, void *host) {
	tf_ptr ptr = 0;
	tf_result r = IN_CONTEXT(ctx, cuMemHostGetDevicePointer_v2, &ptr, host, 0);
	return with_value(r, ptr);
}

tf_result tf_register(uintptr_t ctx, void *host, size_t size) {
	return IN_CONTEXT(ctx, cuMemHostRegister_v2, host, size, TF_REGISTER_PORTABLE | TF_REGISTER_MAPPED);
}

tf_result tf_unregister(uintptr_t ctx, void *host) {
	return IN_CONTEXT(ctx, cuMemHostUnregister, host);
}

tf_result tf_stream_create(uintptr_t ctx) {
	tf_stream stream = NULL;
	tf_result r = IN_CONTEXT(ctx, cuStreamCreate, &stream, TF_STREAM_NON_BLOCKING);
	return with_value(r, (uintptr_t)stream);
}

tf_result tf_stream_sync(uintptr_t ctx, uintptr_t stream) {
	return IN_CONTEXT(ctx, cuStreamSynchronize, (tf_stream)stream);
}

tf_result tf_stream_destroy(uintptr_t ctx, uintptr_t stream) {
	return IN_CONTEXT(ctx, cuStreamDestroy_v2, (tf_stream)stream);
}

bool tf_is_lost(uintptr_t ctx, tf_code code) {
	if (code != TF_UNKNOWN) return is_sticky(code);
	tf_result stream = tf_stream_create(ctx);
	if (stream.code) return true;
	tf_result idle = IN_CONTEXT(ctx, cuStreamQuery, (tf_stream)stream.value);
	tf_stream_destroy(ctx, stream.value);
	return idle.code;
}

tf_result tf_event_create(uintptr_t ctx, unsigned flags) {
	tf_event event = NULL;
	tf_result r = IN_CONTEXT(ctx, cuEventCreate, &event, TF_EVENT_DISABLE_TIMING | flags);
	return with_value(r, (uintptr_t)event);
}

tf_result tf_event_record(uintptr_t ctx, uintptr_t event, uintptr_t stream) {
	return IN_CONTEXT(ctx, cuEventRecord, (tf_event)event, (tf_stream)stream);
}

tf_result tf_event_query(uintptr_t ctx, uintptr_t event) {
	return IN_CONTEXT(ctx, cuEventQuery, (tf_event)event);
}

tf_result tf_event_destroy(uintptr_t ctx, uintptr_t event) {
	return IN_CONTEXT(ctx, cuEventDestroy_v2, (tf_event)event);
}

tf_result tf_memory_export(uintptr_t ctx, tf_ptr ptr, tf_memory_handle *out) {
	return IN_CONTEXT(ctx, cuIpcGetMemHandle, out, ptr);
}

tf_result tf_memory_import(uintptr_t ctx, tf_memory_handle handle, size_t *size) {
	tf_ptr ptr = 0, base = 0;
	tf_result r = IN_CONTEXT(ctx, cuIpcOpenMemHandle_v2, &ptr, handle, TF_LAZY_PEER_ACCESS);
	if (r.code) return r;
	r = IN_CONTEXT(ctx, cuMemGetAddressRange_v2, &base, size, ptr);
	if (r.code) tf_memory_close(ctx, ptr);
	// A small allocation may come as part of a larger block.
	*size -= ptr - base;
	return with_value(r, ptr);
}

tf_result tf_memory_close(uintptr_t ctx, tf_ptr ptr) {
	return IN_CONTEXT(ctx, cuIpcCloseMemHandle, ptr);
}

tf_result tf_event_export(uintptr_t ctx, uintptr_t event, tf_event_handle *out) {
	return IN_CONTEXT(ctx, cuIpcGetEventHandle, out, (tf_event)event);
}

tf_result tf_event_import(uintptr_t ctx, tf_event_handle handle) {
	tf_event event = NULL;
	tf_result r = IN_CONTEXT(ctx, cuIpcOpenEventHandle, &event, handle);
	return with_value(r, (uintptr_t)event);
}

tf_result tf_module_load(uintptr_t ctx, const char *ptx) {
	tf_module module = NULL;
	tf_result r = IN_CONTEXT(ctx, cuModuleLoadData, &module, ptx);
	return with_value(r, (uintptr_t)module);
}

tf_result tf_module_function(uintptr_t ctx, uintptr_t module, const char *name) {
	tf_function function = NULL;
	tf_result r = IN_CONTEXT(ctx, cuModuleGetFunction, &function, (tf_module)module, name);
	return with_value(r, (uintptr_t)function);
}

tf_result tf_module_unload(uintptr_t ctx, uintptr_t module) {
	return IN_CONTEXT(ctx, cuModuleUnload, (tf_module)module);
}

tf_result tf_launch(uintptr_t ctx, uintptr_t function, uintptr_t stream, unsigned blocks,
		    unsigned threads, uint64_t args[TF_MAX_KERNEL_ARGS]) {
	void *params[TF_MAX_KERNEL_ARGS];
	for (int i = 0; i < TF_MAX_KERNEL_ARGS; i++) params[i] = &args[i];
	return IN_CONTEXT(ctx, cuLaunchKernel, (tf_function)function, blocks, 1, 1, threads, 1, 1, 0,
			  (tf_stream)stream, params, NULL);
}
