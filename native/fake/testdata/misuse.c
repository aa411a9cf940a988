// Each case makes one mistake that a GPU would punish, and checks that the fake
// does. With no argument it lists the cases; with one it runs that case.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../src/api.h"

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)
#define OK(call) CHECK((call) == CUDA_SUCCESS)
#define INVALID(call) CHECK((call) == CUDA_ERROR_INVALID_VALUE)

enum { PAGE = 4096, SIZE = 4 * PAGE };

// Every case starts with a context, two streams, an event, SIZE bytes of zeros
// on the device, and as many on the host, of which pages 0 and 1 are
// registered, separately.
static CUcontext ctx;
static CUstream stream, other;
static CUevent event;
static CUdeviceptr device;
static char *host;

static void fill(CUstream s, uint64_t value, uint64_t nanoseconds) {
	CUmodule module;
	CUfunction kernel;
	uint64_t size = SIZE;
	void *params[] = {&device, &size, &value, &nanoseconds};
	OK(cuModuleLoadData(&module, ".version 6.3 .entry delayed_fill("));
	OK(cuModuleGetFunction(&kernel, module, "delayed_fill"));
	OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, s, params, NULL));
}

static char first_byte(CUstream s) {
	OK(cuMemcpyDtoHAsync_v2(host, device, 1, s));
	OK(cuStreamSynchronize(s));
	return host[0];
}

// batch copies the first count bytes to the host, one by one.
static CUresult batch(size_t count, unsigned order, CUstream s) {
	static CUdeviceptr dsts[SIZE], srcs[SIZE];
	static size_t sizes[SIZE];
	for (size_t i = 0; i < count; i++) dsts[i] = (uintptr_t)host + i, srcs[i] = device + i, sizes[i] = 1;
	CUmemcpyAttributes attributes = {.srcAccessOrder = order};
	return cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, &attributes, &(size_t){0}, 1, s);
}

static void reading_before_the_sync(void) {
	host[0] = 7;
	OK(cuMemcpyDtoHAsync_v2(host, device, 1, stream));
	OK(cuStreamSynchronize(other));
	CHECK(host[0] == 7);
	OK(cuStreamSynchronize(stream));
	CHECK(host[0] == 0);
}

static void changing_a_source_before_the_sync(void) {
	host[1] = 7;
	OK(cuMemcpyHtoDAsync_v2(device, host + 1, 1, stream));
	host[1] = 8;
	CHECK(first_byte(stream) == 8);
}

static void pass(int signal) {
	_exit(signal != SIGSEGV);
}

static void reading_a_device_address(void) {
	signal(SIGSEGV, pass);
	printf("read %d\n", *(volatile char *)device);
	exit(1);
}

static void copying_out_of_bounds(void) {
	INVALID(cuMemcpyDtoHAsync_v2(host, device + SIZE - 1, 2, stream));
	INVALID(cuMemcpyHtoDAsync_v2(device + SIZE, host, 1, stream));
	INVALID(cuMemcpyDtoHAsync_v2((void *)device, (uintptr_t)host, 1, stream));
	OK(cuMemFree_v2(device));
	INVALID(cuMemcpyDtoHAsync_v2(host, device, 1, stream));
	INVALID(cuMemFree_v2(device));
}

static void spanning_two_allocations(void) {
	CUdeviceptr next;
	OK(cuMemAlloc_v2(&next, SIZE));
	CHECK(next == device + SIZE);
	INVALID(cuMemcpyDtoHAsync_v2(host, next - 1, 2, stream));
}

static void *allocate(void *result) {
	CUdeviceptr ptr;
	*(CUresult *)result = cuMemAlloc_v2(&ptr, 1);
	return NULL;
}

static void calling_from_another_thread(void) {
	pthread_t thread;
	CUresult result;
	CHECK(!pthread_create(&thread, NULL, allocate, &result) && !pthread_join(thread, NULL));
	CHECK(result == CUDA_ERROR_INVALID_CONTEXT);
}

static void using_a_released_context(void) {
	OK(cuDevicePrimaryCtxRelease_v2(0));
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

static void using_destroyed_handles(void) {
	OK(cuStreamDestroy_v2(other));
	CHECK(cuStreamSynchronize(other) == CUDA_ERROR_INVALID_HANDLE);
	OK(cuEventDestroy_v2(event));
	CHECK(cuEventQuery(event) == CUDA_ERROR_INVALID_HANDLE);
}

static void spanning_two_registrations(void) {
	OK(cuMemcpyDtoHAsync_v2(host, device, PAGE, stream));
	INVALID(cuMemcpyDtoHAsync_v2(host, device, PAGE + 1, stream));
}

static void mixing_registered_and_plain_memory(void) {
	INVALID(cuMemcpyDtoHAsync_v2(host + 2 * PAGE - 1, device, 2, stream));
	OK(cuMemHostUnregister(host));
	INVALID(cuMemcpyHtoDAsync_v2(device, host + PAGE - 1, 2, stream));
	INVALID(cuMemcpyHtoDAsync_v2(device, host, SIZE, stream));
}

static void registering_badly(void) {
	CHECK(cuMemHostRegister_v2(host + PAGE, 2 * PAGE, 0) == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
	CHECK(cuMemHostUnregister(host + 1) == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
	CHECK(!munmap(host + 3 * PAGE, PAGE));
	INVALID(cuMemHostRegister_v2(host + 2 * PAGE, 2 * PAGE, 0));
}

static void unregistering_under_a_copy(void) {
	OK(cuMemcpyDtoHAsync_v2(host, device, 1, stream));
	OK(cuMemHostUnregister(host + PAGE));
	CHECK(cuMemHostUnregister(host) == CUDA_ERROR_ILLEGAL_ADDRESS);
	CHECK(cuStreamSynchronize(other) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void unmapping_before_unregistering(void) {
	CHECK(!munmap(host, PAGE));
	CHECK(cuMemHostUnregister(host) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void freeing_under_a_copy(void) {
	OK(cuMemcpyHtoDAsync_v2(device + 1, host, 1, stream));
	OK(cuStreamDestroy_v2(stream));
	CHECK(cuMemFree_v2(device) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void batching_on_the_legacy_stream(void) {
	INVALID(batch(2, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, NULL));
	INVALID(batch(2, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, CU_STREAM_LEGACY));
}

static void batching_too_much(void) {
	OK(batch(8192, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream));
	INVALID(batch(8193, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream));
}

static void batching_without_stream_order(void) {
	INVALID(batch(2, 0, stream));
	fill(stream, 7, 0);
	OK(batch(2, CU_MEMCPY_SRC_ACCESS_ORDER_ANY, stream));
	OK(cuStreamSynchronize(stream));
	CHECK(host[0] == 0);
	fill(stream, 8, 0);
	OK(batch(2, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream));
	OK(cuStreamSynchronize(stream));
	CHECK(host[0] == 8);
}

static void batching_without_host_pointers(void) {
	CHECK(first_byte(stream) == 0);
	OK(batch(2, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream));
	CHECK(cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void waiting_for_an_unrecorded_event(void) {
	fill(other, 7, 0);
	OK(cuEventQuery(event));
	OK(cuStreamWaitEvent(stream, event, 0));
	OK(cuEventRecord(event, other));
	CHECK(first_byte(stream) == 0);
	OK(cuStreamWaitEvent(stream, event, 0));
	CHECK(first_byte(stream) == 7);
}

static void trusting_an_event_too_far(void) {
	fill(other, 7, 0);
	OK(cuEventRecord(event, other));
	fill(other, 8, 0);
	CHECK(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
	OK(cuEventQuery(event));
	CHECK(first_byte(stream) == 7);
}

static void giving_up_on_a_slow_kernel(void) {
	fill(other, 7, 3600000000000);
	OK(cuEventRecord(event, other));
	for (int i = 0; i < 100; i++) CHECK(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
	CHECK(first_byte(stream) == 0);
}

static void relying_on_the_legacy_stream(void) {
	CUstream blocking;
	OK(cuStreamCreate(&blocking, 0));
	fill(NULL, 7, 0);
	CHECK(first_byte(stream) == 0);
	CHECK(first_byte(blocking) == 7);
}

#include "kernels.h"
#include "sharing.h"

#define CASE(name) {#name, name}
static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(reading_before_the_sync),
	CASE(changing_a_source_before_the_sync),
	CASE(reading_a_device_address),
	CASE(copying_out_of_bounds),
	CASE(spanning_two_allocations),
	CASE(calling_from_another_thread),
	CASE(using_a_released_context),
	CASE(using_destroyed_handles),
	CASE(spanning_two_registrations),
	CASE(mixing_registered_and_plain_memory),
	CASE(registering_badly),
	CASE(unregistering_under_a_copy),
	CASE(unmapping_before_unregistering),
	CASE(freeing_under_a_copy),
	CASE(batching_on_the_legacy_stream),
	CASE(batching_too_much),
	CASE(batching_without_stream_order),
	CASE(batching_without_host_pointers),
	CASE(waiting_for_an_unrecorded_event),
	CASE(trusting_an_event_too_far),
	CASE(giving_up_on_a_slow_kernel),
	CASE(relying_on_the_legacy_stream),
	CASE(changing_a_table_before_the_launch_runs),
	CASE(gathering_out_of_bounds),
	CASE(gathering_into_unmapped_memory),
	CASE(misaligning_a_table),
	CASE(gathering_without_host_pointers),
	CASE(writing_to_read_only_memory),
	CASE(exporting_pooled_memory),
	CASE(copying_after_a_stream_ordered_free),
	CASE(trusting_an_address_to_name_a_buffer),
	CASE(calling_in_a_forked_child),
	CASE(forgetting_to_close_an_import),
	CASE(closing_under_a_copy),
	CASE(copying_what_the_exporter_freed),
	CASE(skipping_the_wait_for_another_process),
};

static void set_up(void) {
	CHECK(cuDevicePrimaryCtxRetain(&ctx, 0) == CUDA_ERROR_NOT_INITIALIZED);
	OK(cuInit(0));
	OK(cuDevicePrimaryCtxRetain(&ctx, 0));
	CHECK(cuMemAlloc_v2(&device, SIZE) == CUDA_ERROR_INVALID_CONTEXT);
	OK(cuCtxSetCurrent(ctx));
	OK(cuMemAlloc_v2(&device, SIZE));
	OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
	OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	host = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	OK(cuMemHostRegister_v2(host, PAGE, 0));
	OK(cuMemHostRegister_v2(host + PAGE, PAGE, 0));
}

int main(int argc, char **argv) {
	if (argc == 2 && !strcmp(argv[1], "exporter")) set_up(), serve();
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
		if (argc == 1) {
			puts(cases[i].name);
		} else if (!strcmp(argv[1], cases[i].name)) {
			set_up();
			cases[i].run();
			return 0;
		}
	}
	return argc > 1;
}
