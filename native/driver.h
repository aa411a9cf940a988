// The part of the CUDA driver's ABI that we use, declared here so that the
// build needs no toolkit. scripts/check-cuda-headers.sh compares every type,
// constant and function below with NVIDIA's cuda.h.
#ifndef TF_DRIVER_H
#define TF_DRIVER_H

#include <stddef.h>

// The structs carry NVIDIA's tags, and its enums are unsigned, so the function
// types below are compatible with the real ones.
struct CUuuid_st;
struct CUmemcpyAttributes_st;
typedef struct CUctx_st *tf_context;
typedef struct CUstream_st *tf_stream;
typedef struct CUevent_st *tf_event;
typedef struct CUmod_st *tf_module;
typedef struct CUfunc_st *tf_function;
typedef unsigned long long tf_ptr;
typedef unsigned tf_code;

typedef struct {
	char bytes[16];
} tf_uuid;

// Handles are passed by value, which takes the whole type.
#ifndef CUDA_VERSION
struct CUipcMemHandle_st {
	char reserved[64];
};
struct CUipcEventHandle_st {
	char reserved[64];
};
#endif
typedef struct CUipcMemHandle_st tf_memory_handle;
typedef struct CUipcEventHandle_st tf_event_handle;

typedef struct {
	unsigned type;
	int id;
} tf_location;

typedef struct {
	unsigned src_access_order;
	tf_location src_hint, dst_hint;
	unsigned flags;
} tf_copy_attributes;

// X(our name, NVIDIA's name, value)
#define TF_CONSTANTS(X) \
	X(TF_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2) \
	X(TF_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY, 34) \
	X(TF_NEEDS_NEWER_DRIVER, CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, 36) \
	X(TF_DEVICE_UNAVAILABLE, CUDA_ERROR_DEVICE_UNAVAILABLE, 46) \
	X(TF_NO_DEVICE, CUDA_ERROR_NO_DEVICE, 100) \
	X(TF_NOT_READY, CUDA_ERROR_NOT_READY, 600) \
	X(TF_CONTEXT_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED, 709) \
	X(TF_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED, 801) \
	X(TF_SYSTEM_NOT_READY, CUDA_ERROR_SYSTEM_NOT_READY, 802) \
	X(TF_DRIVER_MISMATCH, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803) \
	X(TF_COMPAT_UNSUPPORTED, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, 804) \
	X(TF_UNKNOWN, CUDA_ERROR_UNKNOWN, 999) \
	X(TF_COMPUTE_MODE, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 20) \
	X(TF_EXCLUSIVE_PROCESS, CU_COMPUTEMODE_EXCLUSIVE_PROCESS, 3) \
	X(TF_CAN_REGISTER_READ_ONLY, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 113) \
	X(TF_CAN_USE_HOST_POINTER, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91) \
	X(TF_HOST_NUMA_ID, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 134) \
	X(TF_POINTER_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
	X(TF_POINTER_HAS_HANDLE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10) \
	X(TF_REGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE, 1) \
	X(TF_REGISTER_MAPPED, CU_MEMHOSTREGISTER_DEVICEMAP, 2) \
	X(TF_REGISTER_READ_ONLY, CU_MEMHOSTREGISTER_READ_ONLY, 8) \
	X(TF_HOST_ALLOC_PORTABLE, CU_MEMHOSTALLOC_PORTABLE, 1) \
	X(TF_HOST_ALLOC_MAPPED, CU_MEMHOSTALLOC_DEVICEMAP, 2) \
	X(TF_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1) \
	X(TF_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING, 2) \
	X(TF_EVENT_INTERPROCESS, CU_EVENT_INTERPROCESS, 4) \
	X(TF_LAZY_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1) \
	X(TF_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
	X(TF_OVERLAP_WITH_COMPUTE, CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE, 1) \
	X(TF_ACCESS_ORDER_STREAM, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)

#define TF_ENUMERATOR(ours, theirs, value) ours = value,
enum { TF_CONSTANTS(TF_ENUMERATOR) };

// X(NVIDIA's name, value) for the errors after which a context is lost.
#define TF_STICKY_ERRORS(X) \
	X(CUDA_ERROR_ECC_UNCORRECTABLE, 214) \
	X(CUDA_ERROR_NVLINK_UNCORRECTABLE, 220) \
	X(CUDA_ERROR_CONTAINED, 226) \
	X(CUDA_ERROR_ILLEGAL_ADDRESS, 700) \
	X(CUDA_ERROR_LAUNCH_TIMEOUT, 702) \
	X(CUDA_ERROR_ASSERT, 710) \
	X(CUDA_ERROR_HARDWARE_STACK_ERROR, 714) \
	X(CUDA_ERROR_ILLEGAL_INSTRUCTION, 715) \
	X(CUDA_ERROR_MISALIGNED_ADDRESS, 716) \
	X(CUDA_ERROR_INVALID_ADDRESS_SPACE, 717) \
	X(CUDA_ERROR_INVALID_PC, 718) \
	X(CUDA_ERROR_LAUNCH_FAILED, 719) \
	X(CUDA_ERROR_TENSOR_MEMORY_LEAK, 721) \
	X(CUDA_ERROR_MPS_CLIENT_TERMINATED, 810) \
	X(CUDA_ERROR_EXTERNAL_DEVICE, 911)

// X(exact symbol, parameters). An unsuffixed twin of a _v2 name resolves too,
// but to an older ABI.
#define TF_REQUIRED(X) \
	X(cuInit, (unsigned)) \
	X(cuDriverGetVersion, (int *)) \
	X(cuGetErrorName, (tf_code, const char **)) \
	X(cuDeviceGetCount, (int *)) \
	X(cuDeviceGet, (int *, int)) \
	X(cuDeviceGetName, (char *, int, int)) \
	X(cuDeviceGetUuid_v2, (struct CUuuid_st *, int)) \
	X(cuDeviceGetPCIBusId, (char *, int, int)) \
	X(cuDeviceTotalMem_v2, (size_t *, int)) \
	X(cuDeviceGetAttribute, (int *, unsigned, int)) \
	X(cuDevicePrimaryCtxRetain, (tf_context *, int)) \
	X(cuDevicePrimaryCtxGetState, (int, unsigned *, int *)) \
	X(cuDevicePrimaryCtxRelease_v2, (int)) \
	X(cuCtxPushCurrent_v2, (tf_context)) \
	X(cuCtxPopCurrent_v2, (tf_context *)) \
	X(cuMemAlloc_v2, (tf_ptr *, size_t)) \
	X(cuMemFree_v2, (tf_ptr)) \
	X(cuMemAllocAsync, (tf_ptr *, size_t, tf_stream)) \
	X(cuMemFreeAsync, (tf_ptr, tf_stream)) \
	X(cuMemGetAddressRange_v2, (tf_ptr *, size_t *, tf_ptr)) \
	X(cuPointerGetAttribute, (void *, unsigned, tf_ptr)) \
	X(cuMemHostAlloc, (void **, size_t, unsigned)) \
	X(cuMemFreeHost, (void *)) \
	X(cuMemHostGetDevicePointer_v2, (tf_ptr *, void *, unsigned)) \
	X(cuMemHostRegister_v2, (void *, size_t, unsigned)) \
	X(cuMemHostUnregister, (void *)) \
	X(cuMemcpyDtoHAsync_v2, (void *, tf_ptr, size_t, tf_stream)) \
	X(cuMemcpyHtoDAsync_v2, (tf_ptr, const void *, size_t, tf_stream)) \
	X(cuMemcpyDtoDAsync_v2, (tf_ptr, tf_ptr, size_t, tf_stream)) \
	X(cuStreamCreate, (tf_stream *, unsigned)) \
	X(cuStreamQuery, (tf_stream)) \
	X(cuStreamWaitEvent, (tf_stream, tf_event, unsigned)) \
	X(cuStreamIsCapturing, (tf_stream, unsigned *)) \
	X(cuThreadExchangeStreamCaptureMode, (unsigned *)) \
	X(cuLaunchHostFunc, (tf_stream, void (*)(void *), void *)) \
	X(cuStreamSynchronize, (tf_stream)) \
	X(cuStreamDestroy_v2, (tf_stream)) \
	X(cuEventCreate, (tf_event *, unsigned)) \
	X(cuEventRecord, (tf_event, tf_stream)) \
	X(cuEventQuery, (tf_event)) \
	X(cuEventDestroy_v2, (tf_event)) \
	X(cuIpcGetMemHandle, (tf_memory_handle *, tf_ptr)) \
	X(cuIpcOpenMemHandle_v2, (tf_ptr *, tf_memory_handle, unsigned)) \
	X(cuIpcCloseMemHandle, (tf_ptr)) \
	X(cuIpcGetEventHandle, (tf_event_handle *, tf_event)) \
	X(cuIpcOpenEventHandle, (tf_event *, tf_event_handle)) \
	X(cuModuleLoadData, (tf_module *, const void *)) \
	X(cuModuleGetFunction, (tf_function *, tf_module, const char *)) \
	X(cuModuleUnload, (tf_module)) \
	X(cuLaunchKernel, (tf_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
			   unsigned, tf_stream, void **, void **))

// Optional symbols, by the CUDA version that introduced them.
#define TF_SINCE_12_8(X) \
	X(cuMemcpyBatchAsync, (tf_ptr *, tf_ptr *, size_t *, size_t, struct CUmemcpyAttributes_st *, \
			       size_t *, size_t, size_t *, tf_stream))
#define TF_SINCE_13_0(X) \
	X(cuMemcpyBatchAsync_v2, (tf_ptr *, tf_ptr *, size_t *, size_t, \
				  struct CUmemcpyAttributes_st *, size_t *, size_t, tf_stream))

#define TF_FIELD(name, parameters) tf_code(*name) parameters;
struct tf_driver {
	TF_REQUIRED(TF_FIELD)
	TF_SINCE_12_8(TF_FIELD)
	TF_SINCE_13_0(TF_FIELD)
};

// These are written by tf_load and only read after that.
extern struct tf_driver tf_cu;
extern unsigned tf_copy_flags; // of the batch call

#endif
