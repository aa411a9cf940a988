// The functions that Go and the Python module call.
//
// A goroutine may be on another thread at each call, and the current context is
// per thread. So each function that needs one pushes it on entry and pops it on
// return, which also leaves the embedding program's choice of device alone.
//
// Handles and addresses cross as integers, and results come back by value, so
// a call makes nothing escape to Go's heap.
#ifndef TF_NATIVE_H
#define TF_NATIVE_H

#include <stdbool.h>
#include <stdint.h>

#include "driver.h"

// tf_result is the driver's answer, the symbol that gave it and, from calls
// that make or measure something, that value.
typedef struct {
	tf_code code;
	const char *call;
	uint64_t value;
} tf_result;

#define TF_CALL(name, ...) ((tf_result){.code = tf_cu.name(__VA_ARGS__), .call = #name})

// tf_load opens the driver. It returns false with the loader's message in
// *problem, or with the name of a required symbol in *missing.
bool tf_load(const char **problem, const char **missing);
const char *tf_error_name(tf_code code);
// tf_is_lost reports whether a call's error has ended its context. The driver
// does not say so of an unknown error, so after one it tries the context.
bool tf_is_lost(uintptr_t ctx, tf_code code);
bool tf_has_batch(void);

// tf_init starts the driver and counts its devices.
tf_result tf_init(void);

typedef struct {
	int device;
	int driver_version;
	int can_use_host_pointer, can_register_read_only, compute_mode;
	int numa_node;
	size_t memory;
	tf_uuid uuid;
	char name[256], pci_bus_id[32];
} tf_properties;

tf_result tf_describe(int ordinal, tf_properties *out);
tf_result tf_retain(int device);
tf_result tf_release(int device);

tf_result tf_alloc(uintptr_t ctx, size_t size);
tf_result tf_free(uintptr_t ctx, tf_ptr ptr);
tf_result tf_host_alloc(uintptr_t ctx, size_t size, void **host);
tf_result tf_host_free(uintptr_t ctx, void *host);
tf_result tf_host_address(uintptr_t ctx, void *host);
tf_result tf_register(uintptr_t ctx, void *host, size_t size);
tf_result tf_unregister(uintptr_t ctx, void *host);

tf_result tf_stream_create(uintptr_t ctx);
tf_result tf_stream_sync(uintptr_t ctx, uintptr_t stream);
tf_result tf_stream_destroy(uintptr_t ctx, uintptr_t stream);

tf_result tf_event_create(uintptr_t ctx, unsigned flags);
tf_result tf_event_record(uintptr_t ctx, uintptr_t event, uintptr_t stream);
tf_result tf_event_query(uintptr_t ctx, uintptr_t event);
tf_result tf_event_destroy(uintptr_t ctx, uintptr_t event);

tf_result tf_memory_export(uintptr_t ctx, tf_ptr ptr, tf_memory_handle *out);
tf_result tf_memory_import(uintptr_t ctx, tf_memory_handle handle, size_t *size);
tf_result tf_memory_close(uintptr_t ctx, tf_ptr ptr);
tf_result tf_event_export(uintptr_t ctx, uintptr_t event, tf_event_handle *out);
tf_result tf_event_import(uintptr_t ctx, tf_event_handle handle);

enum { TF_MAX_KERNEL_ARGS = 8 };

tf_result tf_module_load(uintptr_t ctx, const char *ptx);
tf_result tf_module_function(uintptr_t ctx, uintptr_t module, const char *name);
tf_result tf_module_unload(uintptr_t ctx, uintptr_t module);
tf_result tf_launch(uintptr_t ctx, uintptr_t function, uintptr_t stream, unsigned blocks,
		    unsigned threads, uint64_t args[TF_MAX_KERNEL_ARGS]);

typedef struct {
	uintptr_t host;
	tf_ptr device;
	size_t size;
} tf_copy;

// A span is device memory that a pass must find allocated before it starts.
typedef struct {
	tf_ptr start;
	size_t size;
	bool one_tensor; // and so in one allocation
} tf_span;

// A round is one launch and the copies that go with it: the next so many jobs
// and copies of its pass.
typedef struct {
	size_t jobs, copies;
	unsigned slices;
} tf_round;

typedef struct {
	uintptr_t ctx, stream, kernel;
	int ordinal;
	tf_ptr table; // the jobs, in mapped host memory
	size_t span_count, round_count;
	bool to_host, batch;
} tf_pass;

typedef struct {
	tf_result result;
	uint64_t copies, syncs;
	bool batch_refused;
	size_t good_spans; // if it is not all of them, nothing was submitted
} tf_report;

// tf_run submits a pass and synchronises its stream once.
tf_report tf_run(tf_pass pass, const tf_span *spans, const tf_round *rounds, const tf_copy *copies);

static inline tf_result tf_enter(uintptr_t ctx) {
	return TF_CALL(cuCtxPushCurrent_v2, (tf_context)ctx);
}

// A pop after a successful push fails only if the context is lost, which the
// next call reports.
static inline void tf_leave(void) {
	tf_context popped;
	tf_cu.cuCtxPopCurrent_v2(&popped);
}

#endif
