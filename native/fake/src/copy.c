// Copies and fills.

#include "fake.h"

enum side { HOST, DEVICE };

// locate checks one side of a copy, and finds its bytes.
static CUresult locate(struct op *op, enum side side, uintptr_t address, char **bytes) {
	if (side == DEVICE) {
		const struct range *r = allocation(address, op->size);
		if (!r) return refuse(CUDA_ERROR_INVALID_VALUE, "the device range is not within one allocation");
		if (r->kind == IMPORTED) op->export = r->export;
		*bytes = r->bytes + (address - r->start);
		return CUDA_SUCCESS;
	}
	if (!address || is_device_address(address))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the host address is not the host's");
	const struct range *r = registration(address, op->size);
	if (r && (address < r->start || op->size > r->end - address))
		return refuse(CUDA_ERROR_INVALID_VALUE, "the host range crosses a registration's edge");
	*bytes = (char *)address;
	return CUDA_SUCCESS;
}

// prepare checks a copy and turns it into an op.
static CUresult prepare(struct op *op, enum side to, uintptr_t dst, enum side from, uintptr_t src,
			size_t size) {
	*op = (struct op){.kind = OP_COPY, .size = size};
	char *source = NULL;
	CUresult r;
	if ((r = locate(op, to, dst, &op->dst)) || (r = locate(op, from, src, &source))) return r;
	op->src = source;
	const struct range *pinned = registration(dst, size);
	if (pinned && pinned->flags & CU_MEMHOSTREGISTER_READ_ONLY)
		*op = (struct op){.kind = OP_FAULT, .why = "a copy wrote to memory registered read-only"};
	return CUDA_SUCCESS;
}

static CUresult copy(enum side to, uintptr_t dst, enum side from, uintptr_t src, size_t size, CUstream s) {
	struct op op;
	CUresult r = resolve(&s);
	if (r || !size) return r;
	if ((r = prepare(&op, to, dst, from, src, size))) return r;
	enqueue(s, op);
	if (pageable_waits && to != from && !registration(to == HOST ? dst : src, size)) finish(s, s->queued);
	return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t size, CUstream s) {
	ENTER(cuMemcpyDtoHAsync_v2, NEED_CONTEXT);
	return copy(HOST, (uintptr_t)dst, DEVICE, src, size, s);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t size, CUstream s) {
	ENTER(cuMemcpyHtoDAsync_v2, NEED_CONTEXT);
	return copy(DEVICE, dst, HOST, (uintptr_t)src, size, s);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream s) {
	ENTER(cuMemcpyDtoDAsync_v2, NEED_CONTEXT);
	return copy(DEVICE, dst, DEVICE, src, size, s);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream s) {
	ENTER(cuMemsetD8Async, NEED_CONTEXT);
	struct op op = {.kind = OP_FILL, .size = size, .value = value};
	CUresult r = resolve(&s);
	if (r || !size) return r;
	if (!(r = locate(&op, DEVICE, dst, &op.dst))) enqueue(s, op);
	return r;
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
		if (attrs[i].flags > CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE) return false;
		if (firsts[i] >= count || (i && firsts[i] <= firsts[i - 1])) return false;
	}
	return true;
}

static bool is_registered(uintptr_t address) {
	const struct range *r = registration(address, 1);
	return r && r->kind == REGISTERED;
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
	if (attrs[0].flags) count_call(CALL_HINTED_BATCH);

	for (size_t i = count, a = attr_count - 1; i-- > 0;) {
		if (i < firsts[a]) a--;
		enum side to = is_device_address(dsts[i]) ? DEVICE : HOST;
		enum side from = to == HOST || is_device_address(srcs[i]) ? DEVICE : HOST;
		struct op op = {0};
		r = sizes[i] ? prepare(&op, to, dsts[i], from, srcs[i], sizes[i])
			     : refuse(CUDA_ERROR_INVALID_VALUE, "a copy is empty");
		if (r) {
			*failed = i;
			return r;
		}
		if (!host_pointers && (is_registered(dsts[i]) || is_registered(srcs[i])))
			op = (struct op){.kind = OP_FAULT, .why = "this GPU cannot use host addresses in a batch"};
		else if (op.kind == OP_COPY && attrs[a].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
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
