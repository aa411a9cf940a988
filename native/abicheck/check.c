// Compiles only if native/driver.h agrees with the cuda.h on the include path.
// scripts/check-cuda-headers.sh runs it.

#include <cuda.h>

#include "../driver.h"

#if CUDA_VERSION < 13000
#define CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER TF_NEEDS_NEWER_DRIVER // not named yet
#endif

#define SAME_CONSTANT(ours, theirs, value) _Static_assert((long)ours == (long)theirs, #theirs);
TF_CONSTANTS(SAME_CONSTANT)
#define SAME_ERROR(theirs, value) SAME_CONSTANT(value, theirs, value)
TF_STICKY_ERRORS(SAME_ERROR)

#define SAME_FUNCTION(name, parameters) \
	_Static_assert(__builtin_types_compatible_p(__typeof__(tf_cu.name), __typeof__(&name)), #name);
TF_REQUIRED(SAME_FUNCTION)
#if CUDA_VERSION >= 12080
TF_SINCE_12_8(SAME_FUNCTION)
#endif
#if CUDA_VERSION >= 13000
TF_SINCE_13_0(SAME_FUNCTION)
#endif

#define SAME_SIZE(ours, theirs) \
	_Static_assert(sizeof(ours) == sizeof(theirs) && _Alignof(ours) == _Alignof(theirs), #theirs)
#define SAME_FIELD(ours, our_field, theirs, their_field) \
	_Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) && \
			       sizeof(((ours *)0)->our_field) == sizeof(((theirs *)0)->their_field), \
		       #theirs "." #their_field)

SAME_SIZE(tf_uuid, CUuuid);
SAME_FIELD(tf_uuid, bytes, CUuuid, bytes);

_Static_assert(sizeof(CUipcMemHandle) == 64 && _Alignof(CUipcMemHandle) == 1, "CUipcMemHandle");
_Static_assert(sizeof(CUipcEventHandle) == 64 && _Alignof(CUipcEventHandle) == 1, "CUipcEventHandle");

SAME_SIZE(tf_location, CUmemLocation);
SAME_FIELD(tf_location, type, CUmemLocation, type);
SAME_FIELD(tf_location, id, CUmemLocation, id);

SAME_SIZE(tf_copy_attributes, CUmemcpyAttributes);
SAME_FIELD(tf_copy_attributes, src_access_order, CUmemcpyAttributes, srcAccessOrder);
SAME_FIELD(tf_copy_attributes, src_hint, CUmemcpyAttributes, srcLocHint);
SAME_FIELD(tf_copy_attributes, dst_hint, CUmemcpyAttributes, dstLocHint);
SAME_FIELD(tf_copy_attributes, flags, CUmemcpyAttributes, flags);
