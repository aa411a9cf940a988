// The cases of misuse.c about sharing memory and events between processes.

struct offer {
	CUipcMemHandle memory;
	CUipcEventHandle event;
};

// serve is the exporter's side. At each byte that it reads, it fills its memory
// with that byte and records its event, or at a zero frees the memory.
static _Noreturn void serve(void) {
	struct offer offer;
	OK(cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS));
	OK(cuIpcGetMemHandle(&offer.memory, device + 100));
	OK(cuIpcGetEventHandle(&offer.event, event));
	CHECK(write(1, &offer, sizeof offer) == sizeof offer);
	for (char value; read(0, &value, 1) == 1;) {
		OK(value ? cuMemsetD8Async(device, value, SIZE, stream) : cuMemFree_v2(device));
		OK(cuEventRecord(event, stream));
		CHECK(write(1, &value, 1) == 1);
	}
	exit(0);
}

static pid_t exporter;
static int requests[2], answers[2];

// import starts an exporter, and makes device and event its.
static void import(void) {
	CHECK(!pipe2(requests, O_CLOEXEC) && !pipe2(answers, O_CLOEXEC));
	if (!(exporter = fork())) {
		dup2(requests[0], 0), dup2(answers[1], 1);
		_exit(execl("/proc/self/exe", "misuse", "exporter", NULL));
	}
	close(answers[1]);
	struct offer offer;
	CHECK(read(answers[0], &offer, sizeof offer) == sizeof offer);
	OK(cuIpcOpenMemHandle_v2(&device, offer.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	OK(cuIpcOpenEventHandle(&event, offer.event));
}

static void ask(char value) {
	CHECK(write(requests[1], &value, 1) == 1 && read(answers[0], &value, 1) == 1);
}

static size_t used(void) {
	size_t available, total;
	OK(cuMemGetInfo_v2(&available, &total));
	return total - available;
}

static void forgetting_to_close_an_import(void) {
	size_t before = used();
	import();
	CHECK(used() == before + SIZE);
	CHECK(!kill(exporter, SIGKILL) && waitpid(exporter, NULL, 0) == exporter);
	CHECK(used() == before + SIZE);
	INVALID(cuMemFree_v2(device));
	OK(cuIpcCloseMemHandle(device));
	CHECK(used() == before);
}

static void closing_under_a_copy(void) {
	import();
	OK(cuMemcpyDtoHAsync_v2(host, device, 1, stream));
	CHECK(cuIpcCloseMemHandle(device) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void copying_what_the_exporter_freed(void) {
	import();
	ask(0);
	OK(cuMemcpyDtoHAsync_v2(host, device, 1, stream));
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void skipping_the_wait_for_another_process(void) {
	import();
	ask(7);
	OK(cuStreamWaitEvent(stream, event, 0));
	CHECK(first_byte(stream) == 7);
	ask(8);
	OK(cuEventSynchronize(event));
	CHECK(first_byte(stream) == 8);

	setenv("FAKE_CUDA_EVENT_DELAY_US", "3600000000", 1);
	import();
	ask(7);
	usleep(2000);
	CHECK(cuEventQuery(event) == CUDA_ERROR_NOT_READY && first_byte(stream) == 0);
}

static void exporting_pooled_memory(void) {
	int capable;
	CUipcMemHandle handle;
	OK(cuPointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, device));
	CHECK(capable);
	OK(cuMemAllocAsync(&device, SIZE, stream));
	OK(cuPointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, device));
	CHECK(!capable);
	INVALID(cuIpcGetMemHandle(&handle, device));
}

static void copying_after_a_stream_ordered_free(void) {
	for (int late = 0; late < 2; late++) {
		OK(cuMemAllocAsync(&device, SIZE, stream));
		OK(cuMemcpyDtoHAsync_v2(host, device, 1, late ? other : stream));
		OK(cuMemFreeAsync(device, stream));
		CHECK(cuStreamSynchronize(stream) == (late ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS));
	}
}

static void trusting_an_address_to_name_a_buffer(void) {
	CUipcMemHandle handles[2];
	unsigned long long ids[2];
	CUdeviceptr first = device;
	for (int i = 0; i < 2; i++) {
		OK(cuIpcGetMemHandle(&handles[i], device));
		OK(cuPointerGetAttribute(&ids[i], CU_POINTER_ATTRIBUTE_BUFFER_ID, device));
		OK(cuMemFree_v2(device));
		OK(cuMemAlloc_v2(&device, SIZE));
	}
	CHECK(device == first && ids[0] != ids[1] && memcmp(&handles[0], &handles[1], sizeof *handles));
}

static void calling_in_a_forked_child(void) {
	OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS));
	fill(stream, 7, 0);
	OK(cuEventRecord(event, stream));
	int status;
	if (!fork()) _exit(cuMemFree_v2(device) != CUDA_ERROR_NOT_INITIALIZED);
	CHECK(wait(&status) > 0 && status == 0);
	CHECK(first_byte(stream) == 7);
}
