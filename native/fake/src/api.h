// The driver API as the fake implements it, under NVIDIA's names. It is written
// apart from native/driver.h, so that the two check each other. When NVIDIA's
// cuda.h is included first, its declarations are used and ours are held to them.
#ifndef FAKE_API_H
#define FAKE_API_H

#include <stddef.h>

// The CUDA version of the driver to imitate.
#ifndef FAKE_CUDA_VERSION
#define FAKE_CUDA_VERSION 13000
#endif

#define FAKE_ERRORS(X) \
	X(CUDA_SUCCESS, 0) \
	X(CUDA_ERROR_INVALID_VALUE, 1) \
	X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
	X(CUDA_ERROR_NOT_INITIALIZED, 3) \
	X(CUDA_ERROR_STUB_LIBRARY, 34) \
	X(CUDA_ERROR_DEVICE_UNAVAILABLE, 46) \
	X(CUDA_ERROR_NO_DEVICE, 100) \
	X(CUDA_ERROR_INVALID_DEVICE, 101) \
	X(CUDA_ERROR_INVALID_CONTEXT, 201) \
	X(CUDA_ERROR_ALREADY_MAPPED, 208) \
	X(CUDA_ERROR_ECC_UNCORRECTABLE, 214) \
	X(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, 217) \
	X(CUDA_ERROR_INVALID_PTX, 218) \
	X(CUDA_ERROR_INVALID_HANDLE, 400) \
	X(CUDA_ERROR_NOT_FOUND, 500) \
	X(CUDA_ERROR_NOT_READY, 600) \
	X(CUDA_ERROR_ILLEGAL_ADDRESS, 700) \
	X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709) \
	X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712) \
	X(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713) \
	X(CUDA_ERROR_MISALIGNED_ADDRESS, 716) \
	X(CUDA_ERROR_LAUNCH_FAILED, 719) \
	X(CUDA_ERROR_NOT_SUPPORTED, 801) \
	X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803) \
	X(CUDA_ERROR_UNKNOWN, 999)

#define FAKE_CONSTANTS(X) \
	X(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 20) \
	X(CU_COMPUTEMODE_EXCLUSIVE_PROCESS, 3) \
	X(CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE, 1) \
	X(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91) \
	X(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 113) \
	X(CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED, 125) \
	X(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 134) \
	X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
	X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
	X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10) \
	X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1) \
	X(CU_MEMHOSTALLOC_PORTABLE, 1) \
	X(CU_MEMHOSTALLOC_DEVICEMAP, 2) \
	X(CU_MEMHOSTREGISTER_PORTABLE, 1) \
	X(CU_MEMHOSTREGISTER_DEVICEMAP, 2) \
	X(CU_MEMHOSTREGISTER_READ_ONLY, 8) \
	X(CU_STREAM_NON_BLOCKING, 1) \
	X(CU_STREAM_CAPTURE_STATUS_NONE, 0) \
	X(CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
	X(CU_EVENT_BLOCKING_SYNC, 1) \
	X(CU_EVENT_DISABLE_TIMING, 2) \
	X(CU_EVENT_INTERPROCESS, 4) \
	X(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1) \
	X(CU_MEMCPY_SRC_ACCESS_ORDER_ANY, 3)

#ifdef CUDA_VERSION
#define FAKE_SAME(name, value) _Static_assert(name == value, #name);
FAKE_ERRORS(FAKE_SAME)
FAKE_CONSTANTS(FAKE_SAME)
#else
#define FAKE_ENUMERATOR(name, value) name = value,
typedef enum { FAKE_ERRORS(FAKE_ENUMERATOR) } CUresult;
enum { FAKE_CONSTANTS(FAKE_ENUMERATOR) };
typedef int CUdevice;
typedef unsigned CUdevice_attribute, CUpointer_attribute, CUstreamCaptureStatus, CUstreamCaptureMode;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef void (*CUhostFn)(void *);
typedef struct {
	char bytes[16];
} CUuuid;
typedef struct {
	char reserved[64];
} CUipcMemHandle;
typedef struct {
	char reserved[64];
} CUipcEventHandle;
typedef struct {
	unsigned srcAccessOrder;
	struct {
		unsigned type;
		int id;
	} srcLocHint, dstLocHint;
	unsigned flags;
} CUmemcpyAttributes;
#define CU_STREAM_LEGACY ((CUstream)1)
#endif

_Static_assert(sizeof(CUuuid) == 16, "CUuuid");
_Static_assert(sizeof(CUipcMemHandle) == 64 && sizeof(CUipcEventHandle) == 64, "IPC handles");
_Static_assert(sizeof(CUmemcpyAttributes) == 24, "CUmemcpyAttributes");
_Static_assert(offsetof(CUmemcpyAttributes, srcAccessOrder) == 0, "srcAccessOrder");

// X(exact symbol, parameters)
#define FAKE_SYMBOLS(X) \
	X(cuInit, (unsigned)) \
	X(cuDriverGetVersion, (int *)) \
	X(cuGetErrorName, (CUresult, const char **)) \
	X(cuDeviceGetCount, (int *)) \
	X(cuDeviceGet, (CUdevice *, int)) \
	X(cuDeviceGetName, (char *, int, CUdevice)) \
	X(cuDeviceGetUuid_v2, (CUuuid *, CUdevice)) \
	X(cuDeviceGetPCIBusId, (char *, int, CUdevice)) \
	X(cuDeviceTotalMem_v2, (size_t *, CUdevice)) \
	X(cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice)) \
	X(cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice)) \
	X(cuDevicePrimaryCtxGetState, (CUdevice, unsigned *, int *)) \
	X(cuDevicePrimaryCtxRelease_v2, (CUdevice)) \
	X(cuCtxSetCurrent, (CUcontext)) \
	X(cuCtxGetCurrent, (CUcontext *)) \
	X(cuCtxPushCurrent_v2, (CUcontext)) \
	X(cuCtxPopCurrent_v2, (CUcontext *)) \
	X(cuCtxSynchronize, (void)) \
	X(cuMemAlloc_v2, (CUdeviceptr *, size_t)) \
	X(cuMemFree_v2, (CUdeviceptr)) \
	X(cuMemAllocAsync, (CUdeviceptr *, size_t, CUstream)) \
	X(cuMemFreeAsync, (CUdeviceptr, CUstream)) \
	X(cuMemGetInfo_v2, (size_t *, size_t *)) \
	X(cuMemGetAddressRange_v2, (CUdeviceptr *, size_t *, CUdeviceptr)) \
	X(cuPointerGetAttribute, (void *, CUpointer_attribute, CUdeviceptr)) \
	X(cuMemHostAlloc, (void **, size_t, unsigned)) \
	X(cuMemFreeHost, (void *)) \
	X(cuMemHostGetDevicePointer_v2, (CUdeviceptr *, void *, unsigned)) \
	X(cuMemHostRegister_v2, (void *, size_t, unsigned)) \
	X(cuMemHostUnregister, (void *)) \
	X(cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream)) \
	X(cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream)) \
	X(cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
	X(cuMemsetD8Async, (CUdeviceptr, unsigned char, size_t, CUstream)) \
	X(cuMemcpyBatchAsync, (CUdeviceptr *, CUdeviceptr *, size_t *, size_t, CUmemcpyAttributes *, \
			       size_t *, size_t, size_t *, CUstream)) \
	X(cuMemcpyBatchAsync_v2, (CUdeviceptr *, CUdeviceptr *, size_t *, size_t, \
				  CUmemcpyAttributes *, size_t *, size_t, CUstream)) \
	X(cuStreamCreate, (CUstream *, unsigned)) \
	X(cuStreamSynchronize, (CUstream)) \
	X(cuStreamQuery, (CUstream)) \
	X(cuStreamWaitEvent, (CUstream, CUevent, unsigned)) \
	X(cuStreamDestroy_v2, (CUstream)) \
	X(cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus *)) \
	X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *)) \
	X(cuLaunchHostFunc, (CUstream, CUhostFn, void *)) \
	X(cuEventCreate, (CUevent *, unsigned)) \
	X(cuEventRecord, (CUevent, CUstream)) \
	X(cuEventQuery, (CUevent)) \
	X(cuEventSynchronize, (CUevent)) \
	X(cuEventDestroy_v2, (CUevent)) \
	X(cuIpcGetMemHandle, (CUipcMemHandle *, CUdeviceptr)) \
	X(cuIpcOpenMemHandle_v2, (CUdeviceptr *, CUipcMemHandle, unsigned)) \
	X(cuIpcCloseMemHandle, (CUdeviceptr)) \
	X(cuIpcGetEventHandle, (CUipcEventHandle *, CUevent)) \
	X(cuIpcOpenEventHandle, (CUevent *, CUipcEventHandle)) \
	X(cuModuleLoadData, (CUmodule *, const void *)) \
	X(cuModuleGetFunction, (CUfunction *, CUmodule, const char *)) \
	X(cuModuleUnload, (CUmodule)) \
	X(cuLaunchKernel, (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
			   unsigned, CUstream, void **, void **))

#define FAKE_DECLARE(name, parameters) CUresult name parameters;
FAKE_SYMBOLS(FAKE_DECLARE)

// fake_calls is the fake's own. It returns how often this process, or its main
// thread, has called a symbol, or -1 if there is no such symbol.
long fake_calls(const char *symbol, int main_thread);

#endif
