// Copies between the host and the device.

#include "fake.h"

// prepare checks a copy and turns it into an op.
static CUresult prepare(struct op *op, bool to_host, uintptr_t host, CUdeviceptr device, size_t size) {
	char *bytes = device_bytes(device, size);
	if (!bytes)
		return refuse(CUDA_ERROR_INVALID_VALUE, "the device range is not within one allocation");
	if (!host || is_device_address(host))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the host address is not the host's");
	const struct range *r = registration(host, size);
	if (r && (host < r->start || size > r->end - host))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the host range crosses a registration's edge");
	if (r && to_host && r->flags & CU_MEMHOSTREGISTER_READ_ONLY)
		return refuse(CUDA_ERROR_INVALID_VALUE, "the destination is registered read-only");
	*op = (struct op){
		.kind = OP_COPY,
		.dst = to_host ? (char *)host : bytes,
		.src = to_host ? bytes : (char *)host,
		.size = size,
	};
	return CUDA_SUCCESS;
}

static CUresult copy(bool to_host, uintptr_t host, CUdeviceptr device, size_t size, CUstream s) {
	struct op op;
	CUresult r = resolve(&s);
	if (r || !size) return r;
	if (!(r = prepare(&op, to_host, host, device, size))) enqueue(s, op);
	return r;
}

CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t size, CUstream s) {
	ENTER(cuMemcpyDtoHAsync_v2, NEED_CONTEXT);
	return copy(true, (uintptr_t)dst, src, size, s);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t size, CUstream s) {
	ENTER(cuMemcpyHtoDAsync_v2, NEED_CONTEXT);
	return copy(false, (uintptr_t)src, dst, size, s);
}

#if FAKE_CUDA_VERSION >= 12080

// The real limit is undocumented, and a crash marks it.
enum { MAX_BATCH = 8192 };

static bool valid_attributes(const CUmemcpyAttributes *attrs, const size_t *firsts, size_t attr_count,
			     size_t count) {
	if (!attr_count || attr_count > count || firsts[0]) return false;
	for (size_t i = 0; i < attr_count; i++) {
		unsigned order = attrs[i].srcAccessOrder;
		if (order < CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || order > CU_MEMCPY_SRC_ACCESS_ORDER_ANY)
			return false;
		if (firsts[i] >= count || (i && firsts[i] <= firsts[i - 1])) return false;
	}
	return true;
}

// batch queues its copies last to first, as they have no order. What it queued
// before a bad one stays queued.
static CUresult batch(const CUdeviceptr *dsts, const CUdeviceptr *srcs, const size_t *sizes,
		      size_t count, const CUmemcpyAttributes *attrs, const size_t *firsts,
		      size_t attr_count, size_t *failed, CUstream s) {
	*failed = SIZE_MAX;
	CUresult r = resolve(&s);
	if (r) return r;
	if (s == current()->legacy) return refuse(CUDA_ERROR_INVALID_VALUE, "it is the legacy stream");
	if (!count || count > MAX_BATCH) return refuse(CUDA_ERROR_INVALID_VALUE, "bad batch length");
	if (!valid_attributes(attrs, firsts, attr_count, count))
		return refuse(CUDA_ERROR_INVALID_VALUE, "bad attributes");

	for (size_t i = count, a = attr_count - 1; i-- > 0;) {
		if (i < firsts[a]) a--;
		bool to_host = is_device_address(srcs[i]);
		uintptr_t host = to_host ? dsts[i] : srcs[i];
		struct op op = {0};
		r = sizes[i] ? prepare(&op, to_host, host, to_host ? srcs[i] : dsts[i], sizes[i])
			     : refuse(CUDA_ERROR_INVALID_VALUE, "a copy is empty");
		if (r) {
			*failed = i;
			return r;
		}
		if (!host_pointers && registration(host, op.size))
			op = (struct op){.kind = OP_FAULT, .why = "this GPU cannot use host addresses in a batch"};
		else if (attrs[a].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
			op.early = memcpy(must(malloc(op.size)), op.src, op.size);
		enqueue(s, op);
	}
	return CUDA_SUCCESS;
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
			    CUmemcpyAttributes *attrs, size_t *firsts, size_t attr_count,
			    size_t *failed, CUstream s) {
	ENTER(cuMemcpyBatchAsync, NEED_CONTEXT);
	return batch(dsts, srcs, sizes, count, attrs, firsts, attr_count, failed, s);
}

#endif

#if FAKE_CUDA_VERSION >= 13000
CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
			       CUmemcpyAttributes *attrs, size_t *firsts, size_t attr_count,
			       CUstream s) {
	ENTER(cuMemcpyBatchAsync_v2, NEED_CONTEXT);
	size_t failed;
	return batch(dsts, srcs, sizes, count, attrs, firsts, attr_count, &failed, s);
}
#endif
