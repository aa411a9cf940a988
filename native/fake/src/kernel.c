// Kernels. The fake reads no PTX: it has a host twin of each kernel that it
// knows, and finds that by name.

#include "fake.h"

#include <stdio.h>

struct CUmod_st {
	char *ptx;
};

struct launch {
	unsigned grid[3], block[3];
	void **params;
};

// A twin turns a launch into an op.
struct CUfunc_st {
	const char *name;
	struct op (*twin)(const struct launch *);
};

static uint64_t parameter(void **params, int i) {
	return *(uint64_t *)params[i];
}

// The twin of delayed_fill.ptx.
static struct op delayed_fill(const struct launch *l) {
	void **params = l->params;
	size_t size = parameter(params, 1);
	char *bytes = size ? device_bytes(parameter(params, 0), size) : NULL;
	if (size && !bytes) return (struct op){.kind = OP_FAULT, .why = "a kernel wrote out of bounds"};
	return (struct op){
		.kind = OP_FILL,
		.dst = bytes,
		.size = size,
		.value = (uint8_t)parameter(params, 2),
		.nanoseconds = parameter(params, 3),
	};
}

static struct op move(const struct launch *l, bool gather) {
	if (l->block[0] != 256 || l->block[1] != 1 || l->block[2] != 1 || l->grid[2] != 1)
		return (struct op){.kind = OP_FAULT, .why = "the kernel needs a flat grid and blocks of 256"};
	return (struct op){
		.kind = OP_CALL,
		.call = run_jobs,
		.arguments = {parameter(l->params, 0), l->grid[0], gather},
		.is_kernel = true,
	};
}

static struct op gather(const struct launch *l) {
	return move(l, true);
}

static struct op scatter(const struct launch *l) {
	return move(l, false);
}

static struct CUfunc_st kernels[] = {
	{"delayed_fill", delayed_fill},
	{"tf_gather", gather},
	{"tf_scatter", scatter},
};

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
	ENTER(cuModuleLoadData, NEED_CONTEXT);
	if (!strstr(image, ".version")) return refuse(CUDA_ERROR_INVALID_PTX, "the image is not PTX");
	*out = must(malloc(sizeof **out));
	(*out)->ptx = must(strdup(image));
	return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
	ENTER(cuModuleGetFunction, NEED_CONTEXT);
	char entry[128];
	snprintf(entry, sizeof entry, ".entry %s(", name);
	if (!strstr(module->ptx, entry)) return CUDA_ERROR_NOT_FOUND;
	for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
		if (!strcmp(kernels[i].name, name)) {
			*out = &kernels[i];
			return CUDA_SUCCESS;
		}
	}
	return refuse(CUDA_ERROR_NOT_SUPPORTED, "the fake has no twin of this kernel");
}

CUresult cuModuleUnload(CUmodule module) {
	ENTER(cuModuleUnload, NEED_CONTEXT);
	free(module->ptx);
	free(module);
	return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
			unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
			CUstream s, void **params, void **extra) {
	ENTER(cuLaunchKernel, NEED_CONTEXT);
	CUresult r = resolve(&s);
	if (r) return r;
	uint64_t threads = (uint64_t)block_x * block_y * block_z;
	if (!grid_x || !grid_y || !grid_z || !threads || threads > 1024 || shared > 48 << 10 ||
	    grid_x > INT32_MAX || grid_y > 65535 || grid_z > 65535 || !params || extra)
		return refuse(CUDA_ERROR_INVALID_VALUE, "bad launch configuration");
	struct launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, params};
	enqueue(s, kernel->twin(&launch));
	return CUDA_SUCCESS;
}
