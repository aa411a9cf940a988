// What the fake's files share. Package fake's documentation lists its rules.
//
// One lock guards everything. Each entry point takes it with ENTER and holds it
// until it returns, except while it sleeps.
#ifndef FAKE_H
#define FAKE_H

#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#pragma GCC visibility push(hidden)

#define MAX_DEVICES 8
#define DEVICE_MEMORY ((size_t)16 << 30)

#define FAKE_INDEX(name, parameters) CALL_##name,
enum call { FAKE_SYMBOLS(FAKE_INDEX) CALL_HINTED_BATCH, CALL_COUNT };

struct CUctx_st {
	int device, references;
	CUresult lost; // the sticky error, if any
	CUstream legacy;
};

// core.c

enum need { NEED_NOTHING, NEED_INIT, NEED_CONTEXT };

extern int device_count; // the visible ones
extern int physical[MAX_DEVICES]; // by ordinal: the number by which all processes know a GPU
extern bool host_pointers; // device attribute 91
extern bool read_only_pins; // device attribute 113
extern bool exclusive;      // the compute mode
extern bool has_ipc, faults_fire_events, streams_interleave, pageable_waits;
extern int numa_node;
extern uint64_t signal_delay; // in nanoseconds
extern const char *counters_path;

// enter takes the lock, counts the call and returns its error, if it has one
// coming.
CUresult enter(enum call call, enum need need);
void count_call(enum call call);
void leave(const CUresult *unused);
void sleep_unlocked(uint64_t nanoseconds);
// wake_background has another thread call step, under the lock, until it
// returns false.
void wake_background(bool (*step)(void));

// IGNORED, from enter, has the call claim success and do nothing.
#define IGNORED ((CUresult)1000)

#define ENTER(name, need) \
	__attribute__((cleanup(leave))) CUresult entered = enter(CALL_##name, need); \
	if (entered) return entered == IGNORED ? CUDA_SUCCESS : entered

// refuse explains an error on standard error and returns it.
CUresult refuse(CUresult code, const char *why);
// fault is refuse for what would corrupt memory on a GPU: ctx is lost.
CUresult fault(CUcontext ctx, const char *why);
// lose makes code the answer to all further calls in ctx.
CUresult lose(CUcontext ctx, CUresult code);
// must returns the result of an allocation, or aborts.
void *must(void *allocated);
uint64_t random_number(void);

// context.c

// current returns the calling thread's context, or NULL.
CUcontext current(void);

// ranges.c

struct range {
	uintptr_t start, end;
	CUcontext ctx;
	enum { PLAIN, POOLED, IMPORTED, REGISTERED, HOST_ALLOCATED } kind;
	char *bytes; // where the host finds them
	uint64_t buffer_id;
	unsigned flags;        // host memory: CU_MEMHOSTREGISTER_*
	uint64_t account;      // device memory: its place in the ledger
	struct export *export; // if it is exported or imported
	unsigned opens;        // IMPORTED
	int exporter;          // IMPORTED: its pid
};

// A set holds disjoint ranges, by address. A change moves them all.
struct set {
	struct range *at;
	size_t count;
};

// overlap returns the first range that has one of the size bytes at address.
struct range *overlap(const struct set *set, uintptr_t address, size_t size);
// starting_at returns the range that starts at address.
struct range *starting_at(const struct set *set, uintptr_t address);
// insert gives r a new buffer id and adds it.
void insert(struct set *set, struct range r);
void erase(struct set *set, struct range *r);

// ledger.c

uint64_t new_account(int device);
// charge counts r as in use until discharge, or until this process ends.
void charge(const struct range *r);
void discharge(const struct range *r);
size_t bytes_in_use(int device);
// claim_gpu takes a GPU for this process alone, or gives it back. It reports
// whether no other process has it.
bool claim_gpu(int device, bool wanted);

// memory.c

extern struct set allocations;
extern int memory_fd;

bool is_device_address(uintptr_t address);
// allocation returns the allocation that has all of a range, or NULL.
struct range *allocation(CUdeviceptr address, size_t size);
// device_bytes returns where the host finds such a range, or NULL.
char *device_bytes(CUdeviceptr address, size_t size);
// file_offset returns where in memory_fd an allocation of this process lies.
uint64_t file_offset(const struct range *r);
// import_address returns free addresses for an import, or 0.
uintptr_t import_address(size_t size);
// free_allocation frees or closes r, and faults under a pending copy.
CUresult free_allocation(struct range *r);
void drop_memory(CUcontext ctx);

// host.c

// registration returns the first pinned range that overlaps a range, or NULL.
const struct range *registration(uintptr_t address, size_t size);
// mapped_host returns the pinned range that a kernel finds at address, with the
// kernel's addresses, or an empty one.
struct range mapped_host(CUdeviceptr address);
void drop_host_memory(CUcontext ctx);

// ipc.c

// An export describes an allocation or an event, in memory that its importers
// map too.
struct export {
	_Alignas(64) uint64_t id;
	uint64_t offset, size, account; // of an allocation; an event's size is 0
	int device;
	_Atomic bool gone;                // freed or destroyed by its exporter
	_Atomic uint64_t recorded, fired; // an event's latest record, and its latest to end
};

struct export *new_export(void);
void write_handle(char out[64], const struct export *export);
// open_event_export maps the export that an event's handle names.
CUresult open_event_export(const char handle[64], struct export **out);
void close_export(struct export *export);
void close_import(const struct range *r);

// stream.c

// An op is one piece of queued work. Its pointers are the host's.
struct op {
	enum { OP_COPY, OP_FILL, OP_CALL, OP_WAIT, OP_SIGNAL, OP_AWAIT, OP_FAULT } kind;
	char *dst;
	const char *src;
	size_t size;
	char *early;          // OP_COPY: the source's bytes, if read at submission
	int value;            // OP_FILL
	uint64_t nanoseconds; // how long the op takes
	CUstream other;       // OP_WAIT: until this stream...
	uint64_t position;    // ...has done this many ops
	const char *why;      // OP_FAULT

	// OP_SIGNAL and OP_AWAIT: the event, whose record is number position.
	// OP_COPY: the import that it uses, if any.
	struct export *export;

	// OP_CALL: what to run in its turn, and on what.
	void (*call)(CUcontext, const struct op *);
	uint64_t arguments[3];
	bool is_kernel;

	uint64_t ends_at;
	struct op *next;
};

struct CUstream_st {
	CUcontext ctx;
	bool live;
	bool blocking; // ordered with the legacy stream
	bool polled;   // since the last op was queued
	bool running;  // an op of it is half done
	struct op *first, *last;
	uint64_t queued, done;
	unsigned signals; // how many of the ops are OP_SIGNAL
	CUstream next;
};

// How long to sleep before looking again at what another process does.
enum { POLL_NANOSECONDS = 200000 };

CUstream new_stream(CUcontext ctx, bool blocking);
// resolve turns the default streams' handles into a stream, and checks that
// any other is a live stream of the current context.
CUresult resolve(CUstream *stream);
// order_with_legacy makes s's next work wait as the legacy stream's rules say.
void order_with_legacy(CUstream s);
void enqueue(CUstream stream, struct op op);
// poll_stream answers a query of whether s has done its ops up to position.
CUresult poll_stream(CUstream s, uint64_t position, bool *polled);
// finish waits until s has done its ops up to position.
void finish(CUstream s, uint64_t position);
// finish_kernels waits for the kernels that may use a range.
void finish_kernels(const char *bytes, size_t size);
bool has_pending_copy(const char *bytes, size_t size);
void drop_work(CUcontext ctx);
void drop_streams(CUcontext ctx);

// gather.c

// run_jobs is a launch of tf_gather or tf_scatter, as an OP_CALL. Its arguments
// are the table, the number of jobs and whether to gather.
void run_jobs(CUcontext ctx, const struct op *op);

// event.c

void drop_events(CUcontext ctx);

#pragma GCC visibility pop

#endif
