// Compiles only if python/native/abi.h agrees with the headers of NumPy and DLPack.

#include "abi.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <ATen/dlpack.h>
#include <numpy/ndarraytypes.h>

#define SAME_FIELD(ours, our_field, theirs, their_field) \
	_Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) && \
			       sizeof(((ours *)0)->our_field) == sizeof(((theirs *)0)->their_field), \
		       #theirs "." #their_field)
#define SAME(ours, theirs) _Static_assert((long)ours == (long)theirs, #theirs)

SAME_FIELD(NumpyArray, data, PyArrayObject_fields, data);
SAME_FIELD(NumpyArray, rank, PyArrayObject_fields, nd);
SAME_FIELD(NumpyArray, shape, PyArrayObject_fields, dimensions);
SAME_FIELD(NumpyArray, strides, PyArrayObject_fields, strides);
SAME_FIELD(NumpyArray, dtype, PyArrayObject_fields, descr);
SAME_FIELD(NumpyArray, flags, PyArrayObject_fields, flags);
SAME(NUMPY_WRITABLE, NPY_ARRAY_WRITEABLE);

SAME(sizeof(DlpackTensor), sizeof(DLTensor));
SAME_FIELD(DlpackTensor, data, DLTensor, data);
SAME_FIELD(DlpackTensor, device_type, DLTensor, device.device_type);
SAME_FIELD(DlpackTensor, device, DLTensor, device.device_id);
SAME_FIELD(DlpackTensor, rank, DLTensor, ndim);
SAME_FIELD(DlpackTensor, code, DLTensor, dtype.code);
SAME_FIELD(DlpackTensor, bits, DLTensor, dtype.bits);
SAME_FIELD(DlpackTensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(DlpackTensor, shape, DLTensor, shape);
SAME_FIELD(DlpackTensor, strides, DLTensor, strides);
SAME_FIELD(DlpackTensor, offset, DLTensor, byte_offset);
SAME(DLPACK_CPU, kDLCPU);
SAME(DLPACK_CUDA, kDLCUDA);
SAME(DLPACK_PINNED, kDLCUDAHost);

#if DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 2
SAME_FIELD(DlpackVersioned, major, DLManagedTensorVersioned, version.major);
SAME_FIELD(DlpackVersioned, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(DlpackVersioned, tensor, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(DlpackExchange, major, DLPackExchangeAPI, header.version.major);
SAME_FIELD(DlpackExchange, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME(DLPACK_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME(DLPACK_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);
#endif
