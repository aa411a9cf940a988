// Submitting copies and kernels to a stream. The worker and the Python module
// share it. The caller has made the context current.
#ifndef TF_BATCH_H
#define TF_BATCH_H

#include "native.h"

// Drivers have crashed on batches of tens of thousands of entries. At this
// length the cost of a call is already lost among its copies.
enum { TF_MAX_BATCH = 1024 };

// A copy pairs the user's device memory with ours, which is the host's or, for
// TF_PACK, the device's.
typedef enum { TF_TO_HOST, TF_TO_DEVICE, TF_PACK } tf_direction;

// tf_allocation is the device allocation that was looked up last.
typedef struct {
	tf_ptr base;
	size_t size;
} tf_allocation;

typedef struct {
	tf_stream stream;
	tf_direction direction;
	bool batched;       // it uses the driver's batch call
	bool refused;       // the driver answered that call with "unsupported"
	uint64_t submitted; // copies
	tf_allocation last;

	// Copies that await submission.
	size_t count;
	tf_ptr dsts[TF_MAX_BATCH], srcs[TF_MAX_BATCH];
	size_t sizes[TF_MAX_BATCH];
} tf_batch;

void tf_batch_begin(tf_batch *b, tf_stream stream, tf_direction direction, bool batched);

// tf_batch_add cuts a copy where it runs from one device allocation into the next.
tf_result tf_batch_add(tf_batch *b, tf_copy copy);
tf_result tf_batch_flush(tf_batch *b);

// tf_launch_jobs queues the gather or the scatter kernel on a table of tf_job.
tf_result tf_launch_jobs(tf_function kernel, tf_stream stream, tf_ptr table, size_t jobs, unsigned slices);

#endif
