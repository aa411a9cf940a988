// Devices and their primary contexts.

#include "fake.h"

#include <stdio.h>

static struct CUctx_st contexts[MAX_DEVICES];

enum { MAX_DEPTH = 16 };
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

CUcontext current(void) {
	return depth ? stack[depth - 1] : NULL;
}

#define ENTER_DEVICE(name, device) \
	ENTER(name, NEED_INIT); \
	if (device < 0 || device >= device_count) return CUDA_ERROR_INVALID_DEVICE

CUresult cuDeviceGetCount(int *count) {
	ENTER(cuDeviceGetCount, NEED_INIT);
	*count = device_count;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
	ENTER_DEVICE(cuDeviceGet, ordinal);
	*device = ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
	ENTER_DEVICE(cuDeviceGetName, device);
	snprintf(name, (size_t)size, "Fake GPU %d", physical[device]);
	return CUDA_SUCCESS;
}

#if FAKE_CUDA_VERSION >= 11040
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
	ENTER_DEVICE(cuDeviceGetUuid_v2, device);
	memcpy(uuid->bytes, "\xfa\xce\x02\x03\x04\x05\x06\x07\x08\x09\x0a\x0b\x0c\x0d\x0e", 15);
	uuid->bytes[15] = (char)physical[device];
	return CUDA_SUCCESS;
}
#endif

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
	ENTER_DEVICE(cuDeviceTotalMem_v2, device);
	*bytes = DEVICE_MEMORY;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
	ENTER_DEVICE(cuDeviceGetAttribute, device);
	switch ((int)attribute) {
	case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
		*value = host_pointers;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
		*value = read_only_pins;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
		*value = exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
		*value = has_ipc;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
		if (FAKE_CUDA_VERSION < 12020) return CUDA_ERROR_INVALID_VALUE;
		*value = numa_node;
		return CUDA_SUCCESS;
	}
	return refuse(CUDA_ERROR_INVALID_VALUE, "the fake does not know this attribute");
}

// No machine has this PCI domain, so sysfs knows nothing of the fake's GPUs.
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
	ENTER_DEVICE(cuDeviceGetPCIBusId, device);
	snprintf(id, (size_t)size, "FACE:%02X:00.0", physical[device]);
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
	ENTER_DEVICE(cuDevicePrimaryCtxRetain, device);
	CUcontext ctx = &contexts[device];
	if (exclusive && !claim_gpu(physical[device], true))
		return refuse(CUDA_ERROR_DEVICE_UNAVAILABLE, "another process has this exclusive GPU");
	if (!ctx->references++) {
		ctx->device = device;
		ctx->legacy = new_stream(ctx, false);
	}
	*out = ctx;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
	ENTER_DEVICE(cuDevicePrimaryCtxGetState, device);
	*flags = 0;
	*active = contexts[device].references > 0;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
	ENTER_DEVICE(cuDevicePrimaryCtxRelease_v2, device);
	CUcontext ctx = &contexts[device];
	if (!ctx->references) return refuse(CUDA_ERROR_INVALID_CONTEXT, "it is not retained");
	if (!--ctx->references) {
		drop_streams(ctx);
		drop_events(ctx);
		drop_memory(ctx);
		drop_host_memory(ctx);
		if (exclusive) claim_gpu(physical[device], false);
	}
	return CUDA_SUCCESS;
}

static CUresult push(CUcontext ctx) {
	if (depth == MAX_DEPTH) return refuse(CUDA_ERROR_OUT_OF_MEMORY, "contexts are never popped");
	for (int i = 0; i < device_count; i++) {
		if (ctx == &contexts[i]) {
			stack[depth++] = ctx;
			return CUDA_SUCCESS;
		}
	}
	return refuse(CUDA_ERROR_INVALID_CONTEXT, "no such context");
}

CUresult cuCtxPushCurrent_v2(CUcontext ctx) {
	ENTER(cuCtxPushCurrent_v2, NEED_INIT);
	return push(ctx);
}

CUresult cuCtxPopCurrent_v2(CUcontext *out) {
	ENTER(cuCtxPopCurrent_v2, NEED_INIT);
	if (!depth) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
	if (out) *out = current();
	depth--;
	return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
	ENTER(cuCtxSetCurrent, NEED_INIT);
	if (depth) depth--;
	return ctx ? push(ctx) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *out) {
	ENTER(cuCtxGetCurrent, NEED_INIT);
	*out = current();
	return CUDA_SUCCESS;
}
