// Tensors on a GPU.
//
// A send is ordered like any CUDA call: before it returns, it has queued a copy of its
// tensors on the caller's stream, into memory that this module owns. The worker imports
// only that, so the program's allocator may free its own memory at any time.
//
// No caller waits for the driver's slow calls. Threads of their own load the kernels, make
// the buffers and pin the arena, and a copy that comes before that takes a slower way.
// What is taken from the driver is pooled and never given back, since freeing would wait
// for all of the GPU's work.
#ifndef GPU_H
#define GPU_H

#include "connection.h"
#include "describe.h"

#include "batch.h"

typedef struct Gpu Gpu;

// The state of something that a background thread makes. Its other fields are set before READY or FAILED.
typedef enum { UNASKED, MAKING, READY, FAILED } Making;

// A Staging is a buffer through which sends pass: device memory that the worker has
// imported or, without IPC, pinned memory of this process.
typedef struct {
	Gpu *gpu;
	bool on_host;
	_Atomic Making state;
	tf_result failure;
	uintptr_t base;
	tf_memory_handle handle;
	Node lent; // the markers that have a part of it, by offset
	size_t lent_count;
} Staging;

// The first part of a staging buffer is for sends that fit it when they begin. Others pass
// through the rest in pieces, of which one is packed while the other is copied.
#define WHOLE_SIZE (128 * MIB)
#define PIECE_SIZE (16 * MIB)
#define STAGING_SIZE (WHOLE_SIZE + 2 * PIECE_SIZE)

#define BOUNCE_SIZE (16 * MIB)

// A JobTable is pinned memory from which a kernel reads its jobs.
typedef struct {
	char *at;
	size_t size;
} JobTable;

// A Marker is an event, and what must last until it has fired. Each pass in flight has its
// own, since a wait follows only the latest record.
typedef struct {
	Gpu *gpu;
	tf_event event;
	bool shared;  // with the worker
	size_t index; // among the shared ones
	tf_event_handle handle;

	Node watched; // in a connection's list, once nothing else waits for it
	bool fired;
	int64_t recorded_at, next_poll;
	bool looped; // its copies were made one by one

	PyObject *keep;
	Staging *staging;
	Node lent;
	uint64_t offset, size; // of its part of that
	tf_ptr snapshot;
	uint64_t snapshot_size;
	VECTOR(JobTable) tables;
	VECTOR(void *) heap;
} Marker;

struct Gpu {
	int ordinal;
	char uuid[41];
	tf_properties properties;
	uintptr_t context;
	tf_stream own;           // for work that must not wait for what the program queues later
	tf_stream beside_legacy; // batches refuse the legacy stream; this one is ordered with it both ways
	bool packs_by_kernel;
	_Atomic bool batch_refused;

	// The warm-up makes the kernels, the bounce buffer and the first tables.
	_Atomic bool warm;
	tf_result kernel_failure, bounce_failure;
	tf_function gather, scatter;
	uintptr_t bounce;

	pthread_mutex_t relaying; // it orders the users of the bounce buffer; not taken with the GIL
	tf_event bounce_free;

	pthread_mutex_t pooling; // it guards tables
	VECTOR(JobTable) tables;

	_Atomic uint64_t snapshot_bytes;

	VECTOR(Marker *) markers[2]; // idle ones, by whether they are shared
	size_t shared_count;
	Staging staging[2]; // by on_host
};

// gpu.c

Gpu *gpu_get(int ordinal);
// gpu_enter makes the GPU's context current, and lets this thread use the driver even while
// the program captures a CUDA graph. gpu_leave takes what it returned. They need no GIL.
unsigned gpu_enter(const Gpu *gpu);
void gpu_leave(unsigned entered);
// gpu_await_warm_up needs no GIL.
void gpu_await_warm_up(Gpu *gpu);
// staging_prepare has a buffer made, unless it has been asked for, and returns its state.
Making staging_prepare(Staging *staging);
// read_stream returns a stream's handle as an int, or None.
PyObject *read_stream(PyObject *stream);
// gpu_stream finds the stream that a call works on, and refuses one that is being captured.
bool gpu_stream(Gpu *gpu, PyObject *handle, tf_stream *stream);
// explain returns the text of a driver's error.
PyObject *explain(tf_result result);
// check_driver raises DeviceError for a driver's error.
bool check_driver(tf_result result);
PyObject *gpu_uuid(PyObject *module, PyObject *ordinal);
PyObject *warm_up_gpus(PyObject *module, PyObject *unused);
void gpus_after_fork(void);

// marker.c

// marker_take returns NULL if the driver fails, and says why in *failure.
Marker *marker_take(Gpu *gpu, bool shared, tf_result *failure);
// marker_borrow gives a marker size bytes of a buffer, between two offsets, if they are free.
bool marker_borrow(Marker *m, Staging *staging, uint64_t from, uint64_t to, uint64_t size);
// marker_record needs the context, and no GIL. It returns the first of earlier and its own error.
tf_result marker_record(Marker *m, tf_stream stream, tf_result earlier);
// marker_poll sets m->fired if the work before it has ended, well or with the context.
// It returns the driver's error in the second case.
tf_result marker_poll(Marker *m);
// marker_recycle takes back a marker that has fired or was never recorded.
void marker_recycle(Marker *m);
// marker_leave recycles a marker, which may be NULL, once it has fired.
void marker_leave(Marker *m, Connection *c);
void poll_markers(Connection *c);

// enqueue.c. All of it needs the context, and no GIL.

// What the dense side of a copy is.
typedef enum { ON_DEVICE, ALLOCATED, REGISTERED, PAGEABLE } DenseMemory;

// enqueue queues the copies of pieces: contiguous ones as a batch, and the others as one
// kernel. What they need lasts until the marker, which must be recorded later, is recycled.
tf_result enqueue(Marker *m, tf_stream stream, const Pieces *pieces, Direction direction, DenseMemory dense);
// relay is enqueue for pageable memory, whose address each piece has as its position.
tf_result relay(Marker *m, tf_stream stream, const Pieces *pieces, Direction direction);
void note_looping(Connection *c, const Marker *m);

// imports.c

// imports_staging returns the buffer through which a connection's sends pass. While that is
// being settled it returns NULL, and if there can be none it also sets *failure.
Staging *imports_staging(Connection *c, Gpu *gpu, PyObject **failure);
// imports_pull asks the worker to copy pieces of the export buffer once a marker has fired.
Inbox *imports_pull(Connection *c, uint64_t send, Marker *m, const Pieces *pieces);
// imports_forget has a marker's event imported anew at its next use, in case that had failed.
void imports_forget(Connection *c, const Marker *m);
// imports_close closes them now, since the socket may stay open for views.
void imports_close(Connection *c);

// export.c

// An Export is the part of a send that is in GPU memory.
typedef struct Export Export;

// export_begin queues the copy on the caller's stream. It lets go of the GIL meanwhile.
Export *export_begin(Connection *c, Batch *batch, bool blocking);
// export_is_one_pull reports whether the worker can fetch it all, with no place known here.
bool export_is_one_pull(const Export *e);
// export_advance reports whether all bytes are in the arena. runs is NULL until the send has
// its places. If it has failed, it sets *failure.
bool export_advance(Export *e, uint64_t send, const Runs *runs, PyObject **failure);
// export_keeps_sources reports whether a send that does not block still refers to its tensors.
bool export_keeps_sources(const Export *e);
// export_stop reports whether the export no longer writes the arena.
bool export_stop(Export *e);
// export_free takes NULL, or an export that has ended, stopped or never advanced.
void export_free(Export *e);

// upload.c

// An Upload is the copies from the arena to one GPU.
typedef struct {
	Gpu *gpu;
	Pieces direct, relayed;
} Upload;

// upload_add takes a piece whose dense side and position are its address in a mapping.
void upload_add(Upload *u, Connection *c, Mapping *mapping, Piece piece);
// upload_run queues the copies, and keeps the inspection's owners until they have landed.
bool upload_run(Upload *u, Connection *c, const Inspection *in, bool wait);
void upload_free(Upload *u);

#endif
