// Queueing copies and kernels on a stream.

#include "gpu.h"

// A tf_job, as native/kernel/move.h defines it.
enum { TF_DIMENSIONS = 5 };
typedef struct {
	uint64_t packed, spread, skip, bytes, run, reserved;
	uint64_t count[TF_DIMENSIONS];
	int64_t stride[TF_DIMENSIONS];
} tf_job;
_Static_assert(sizeof(tf_job) == 128, "tf_job");

typedef struct {
	VECTOR(tf_job) table;
	uint64_t largest;
} Jobs;

// add_job describes a piece by the first rank dimensions of its pattern, if it has one. More
// dimensions than a job can have make a job for each index of the slowest.
static void add_job(Jobs *jobs, Piece p, int rank) {
	if (rank > TF_DIMENSIONS) {
		uint64_t whole = p.pattern->run;
		for (int d = 0; d < rank - 1; d++) whole *= p.pattern->dimensions[d].count;
		for (uint64_t done = 0; done < p.size;) {
			uint64_t at = p.skip + done;
			Piece part = cut_piece(p, done, MIN(whole - at % whole, p.size - done));
			part.spread += at / whole * p.pattern->dimensions[rank - 1].stride;
			part.skip = at % whole;
			add_job(jobs, part, rank - 1);
			done += part.size;
		}
		return;
	}
	tf_job job = {.packed = p.dense, .spread = p.spread, .skip = p.skip, .bytes = p.size};
	job.run = rank ? p.pattern->run : p.skip + p.size;
	for (int d = 0; d < rank; d++) {
		job.count[d] = p.pattern->dimensions[d].count;
		job.stride[d] = p.pattern->dimensions[d].stride;
	}
	PUSH(jobs->table, job);
	jobs->largest = MAX(jobs->largest, p.size);
}

// take_table uses one from the pool, which has enough for any usual pass.
static tf_result take_table(Marker *m, size_t size, JobTable *out) {
	Gpu *gpu = m->gpu;
	*out = (JobTable){0};
	pthread_mutex_lock(&gpu->pooling);
	JobTable *best = NULL;
	for (JobTable *t = gpu->tables.at; t < gpu->tables.at + gpu->tables.count; t++)
		if (t->size >= size && (!best || t->size < best->size)) best = t;
	if (best) {
		*out = *best;
		*best = gpu->tables.at[--gpu->tables.count];
	}
	pthread_mutex_unlock(&gpu->pooling);
	tf_result r = {0};
	if (!out->at) r = tf_host_alloc(gpu->context, out->size = MAX(2 * size, 64 * KIB), (void **)&out->at);
	if (!r.code) PUSH(m->tables, *out);
	return r;
}

static tf_result launch(Marker *m, tf_stream stream, const Jobs *jobs, Direction direction) {
	Gpu *gpu = m->gpu;
	gpu_await_warm_up(gpu);
	JobTable table;
	size_t count = jobs->table.count;
	tf_result r = gpu->kernel_failure;
	if (!r.code) r = take_table(m, count * sizeof(tf_job), &table);
	if (r.code) return r;
	memcpy(table.at, jobs->table.at, count * sizeof(tf_job));
	unsigned slices = MAX(MIN(jobs->largest / (16 * KIB), 1024 / count), 1);
	return tf_launch_jobs(direction == GATHER ? gpu->gather : gpu->scatter, stream, (uintptr_t)table.at, count, slices);
}

tf_result enqueue(Marker *m, tf_stream stream, const Pieces *pieces, Direction direction, DenseMemory dense) {
	Gpu *gpu = m->gpu;
	bool batched = !gpu->batch_refused && tf_has_batch() && dense != PAGEABLE &&
		       (dense != REGISTERED || gpu->properties.can_use_host_pointer);
	bool by_kernel = direction == GATHER && dense != PAGEABLE && gpu->packs_by_kernel && gpu->warm;
	bool is_legacy = (uintptr_t)stream <= 1;
	tf_direction way = direction == SCATTER ? TF_TO_DEVICE : dense == ON_DEVICE ? TF_PACK : TF_TO_HOST;
	tf_batch batch;
	tf_batch_begin(&batch, is_legacy && batched && pieces->count > 1 ? gpu->beside_legacy : stream, way,
		       batched && (!is_legacy || pieces->count > 1));

	Jobs jobs = {0};
	tf_result r = {0};
	for (const Piece *p = pieces->at; !r.code && p < pieces->at + pieces->count; p++) {
		if (p->pattern || by_kernel)
			add_job(&jobs, *p, p->pattern ? p->pattern->rank : 0);
		else
			r = tf_batch_add(&batch, (tf_copy){p->dense, p->spread + p->skip, p->size});
	}
	if (!r.code) r = tf_batch_flush(&batch);
	if (!r.code && jobs.table.count) r = launch(m, stream, &jobs, direction);
	CLEAR(jobs.table);
	if (batch.refused) gpu->batch_refused = true;
	m->looped |= dense != PAGEABLE && (!batched || batch.refused) && batch.submitted > 1;
	return r;
}

void note_looping(Connection *c, const Marker *m) {
	if (m->looped) note(c, "its driver or GPU cannot batch copies, so it makes them one by one");
}

// A HostCopy is the half of a relay that the driver runs on a thread of its own, in stream order.
typedef struct {
	Direction direction;
	size_t count;
	Piece pieces[];
} HostCopy;

static void run_host_copy(void *argument) {
	const HostCopy *copy = argument;
	Pieces pieces = {0};
	for (size_t i = 0; i < copy->count; i++) add_piece(&pieces, copy->pieces[i]);
	copy_now(&pieces, copy->direction);
}

// enqueue_host_copy queues the copy between the bounce buffer and pageable memory.
static tf_result enqueue_host_copy(Marker *m, tf_stream stream, const Pieces *laid, Direction direction) {
	HostCopy *copy = zeroed(sizeof *copy + laid->count * sizeof(Piece));
	PUSH(m->heap, copy);
	copy->direction = direction;
	for (const Piece *p = laid->at; p < laid->at + laid->count; p++)
		copy->pieces[copy->count++] =
			(Piece){.position = p->position, .spread = p->position, .size = p->size, .dense = p->dense};
	return TF_CALL(cuLaunchHostFunc, stream, run_host_copy, copy);
}

static tf_result relay_round(Marker *m, tf_stream stream, const Pieces *laid, Direction direction) {
	tf_result r = {0};
	if (direction == SCATTER) r = enqueue_host_copy(m, stream, laid, GATHER);
	if (!r.code) r = enqueue(m, stream, laid, direction, ALLOCATED);
	if (!r.code && direction == GATHER) r = enqueue_host_copy(m, stream, laid, SCATTER);
	return r;
}

// The driver may wait for the stream before it copies pageable memory. By way of the bounce
// buffer, the caller does not.
tf_result relay(Marker *m, tf_stream stream, const Pieces *pieces, Direction direction) {
	Gpu *gpu = m->gpu;
	bool strided = false;
	for (size_t i = 0; i < pieces->count; i++) strided |= pieces->at[i].pattern != NULL;
	if (strided) gpu_await_warm_up(gpu);
	if (!gpu->warm || gpu->bounce_failure.code)
		return strided ? gpu->bounce_failure : enqueue(m, stream, pieces, direction, PAGEABLE);

	pthread_mutex_lock(&gpu->relaying);
	tf_result r = TF_CALL(cuStreamWaitEvent, stream, gpu->bounce_free, 0);
	Pieces laid = {0};
	for (Cursor rest = cursor_over(pieces); !r.code && rest.next < rest.end; laid.count = 0) {
		lay_out(&laid, &rest, gpu->bounce, BOUNCE_SIZE);
		r = relay_round(m, stream, &laid, direction);
	}
	CLEAR(laid);
	tf_result recorded = TF_CALL(cuEventRecord, gpu->bounce_free, stream);
	pthread_mutex_unlock(&gpu->relaying);
	return r.code ? r : recorded;
}
