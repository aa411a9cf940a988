// The cases of misuse.c about the gather kernel and mapped host memory.

// table returns room for one job, which gathers the device's first byte to the
// byte after it.
static uint64_t *table(void) {
	uint64_t *job;
	OK(cuMemHostAlloc((void **)&job, PAGE, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
	job[0] = (uintptr_t)&job[16], job[1] = device, job[3] = job[4] = 1;
	return job;
}

static void gather(void *jobs) {
	CUmodule module;
	CUfunction kernel;
	OK(cuModuleLoadData(&module, ".version 8.0 .entry tf_gather("));
	OK(cuModuleGetFunction(&kernel, module, "tf_gather"));
	OK(cuLaunchKernel(kernel, 1, 3, 1, 256, 1, 1, 0, stream, (void *[]){&jobs}, NULL));
}

static void changing_a_table_before_the_launch_runs(void) {
	uint64_t *job = table();
	OK(cuMemsetD8Async(device, 7, 2, stream));
	gather(job);
	job[3] = job[4] = 2;
	CHECK(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY && job[16] == 0);
	OK(cuStreamQuery(stream));
	CHECK(job[16] == 0x0707);
	OK(cuMemFreeHost(job));
}

static void gathering_out_of_bounds(void) {
	uint64_t *job = table();
	job[1] = device + SIZE;
	gather(job);
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void gathering_into_unmapped_memory(void) {
	uint64_t *job = table();
	job[0] = (uintptr_t)host;
	gather(job);
	CHECK(cuCtxSynchronize() == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void misaligning_a_table(void) {
	gather((char *)table() + 4);
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_MISALIGNED_ADDRESS);
}

static void gathering_without_host_pointers(void) {
	uint64_t *job = table();
	char *mapped = host + 2 * PAGE;
	OK(cuMemHostRegister_v2(mapped, PAGE, CU_MEMHOSTREGISTER_DEVICEMAP));
	OK(cuMemHostGetDevicePointer_v2((CUdeviceptr *)&job[0], mapped, 0));
	*mapped = 7;
	gather(job);
	OK(cuStreamSynchronize(stream));
	CHECK(*mapped == 0);
	job[0] = (uintptr_t)mapped;
	gather(job);
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void writing_to_read_only_memory(void) {
	char *file = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open("/proc/self/exe", O_RDONLY), 0);
	INVALID(cuMemHostRegister_v2(file, PAGE, 0));
	OK(cuMemHostRegister_v2(file, PAGE, CU_MEMHOSTREGISTER_READ_ONLY));
	OK(cuMemcpyHtoDAsync_v2(device + 1, file, 1, stream));
	OK(cuMemcpyDtoDAsync_v2(device, device + 1, 1, stream));
	CHECK(first_byte(stream) == *file);
	OK(cuMemcpyDtoHAsync_v2(file, device, 1, stream));
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
}
