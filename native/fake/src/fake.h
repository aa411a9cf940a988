// What the fake's files share. Package fake's documentation lists its rules.
//
// One lock guards everything. Each entry point takes it with ENTER and holds it
// until it returns, except while it sleeps for a kernel.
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
enum call { FAKE_SYMBOLS(FAKE_INDEX) CALL_COUNT };

struct CUctx_st {
	int device, references;
	CUresult lost; // the sticky error, if any
	CUstream legacy;
};

// core.c

enum need { NEED_NOTHING, NEED_INIT, NEED_CONTEXT };

extern int device_count;
extern bool host_pointers; // device attribute 91

// enter takes the lock, counts the call and returns its error, if it has one
// coming.
CUresult enter(enum call call, enum need need);
void leave(const CUresult *unused);
void sleep_unlocked(uint64_t nanoseconds);

#define ENTER(name, need) \
	__attribute__((cleanup(leave))) CUresult entered = enter(CALL_##name, need); \
	if (entered) return entered

// refuse explains an error on standard error and returns it.
CUresult refuse(CUresult code, const char *why);
// fault is refuse for what would corrupt memory on a GPU: ctx is lost.
CUresult fault(CUcontext ctx, const char *why);
// must returns the result of an allocation, or aborts.
void *must(void *allocated);

// context.c

// current returns the calling thread's context, or NULL.
CUcontext current(void);

// memory.c

struct range {
	uintptr_t start, end;
	CUcontext ctx;
	unsigned flags;
};

bool is_device_address(uintptr_t address);
// device_bytes returns where the host finds a range that lies within one
// allocation, or else NULL.
char *device_bytes(CUdeviceptr address, size_t size);
// registration returns the first registration that overlaps a range, or NULL.
const struct range *registration(uintptr_t address, size_t size);
void drop_memory(CUcontext ctx);

// stream.c

// An op is one piece of queued work. Addresses are the host's.
struct op {
	enum { OP_COPY, OP_FILL, OP_WAIT, OP_FAULT } kind;
	char *dst;
	const char *src;
	size_t size;
	char *early;          // OP_COPY: the source's bytes, if read at submission
	int value;            // OP_FILL
	uint64_t nanoseconds; // how long the op takes
	CUstream other;       // OP_WAIT: until this stream...
	uint64_t position;    // ...has done this many ops
	const char *why;      // OP_FAULT

	uint64_t ends_at;
	struct op *next;
};

CUstream new_stream(CUcontext ctx, bool blocking);
// resolve turns the default streams' handles into a stream, and checks that
// any other is a live stream of the current context.
CUresult resolve(CUstream *stream);
void enqueue(CUstream stream, struct op op);
// finish_kernels waits for the kernels that write to a range.
void finish_kernels(const char *bytes, size_t size);
bool has_pending_copy(const char *bytes, size_t size);
void drop_work(CUcontext ctx);
void drop_streams(CUcontext ctx);

#pragma GCC visibility pop

#endif
