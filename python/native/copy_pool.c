// The threads that share large copies. They never take the GIL.
//
// A job is cut into chunks as threads claim them. Jobs take turns, so a small one
// does not wait for a large one. One mutex guards the pool and its jobs.

#include "copy.h"

#include <pthread.h>
#include <sched.h>

enum { MAX_THREADS = 8 }; // a copy is bound by memory, which a few threads saturate

#define PER_THREAD (192 * KIB) // the least that is worth waking another
#define MIN_CHUNK (32 * KIB)   // chunks shrink towards the end, so that threads end together
#define MAX_CHUNK MIB
#define TURN (16 * MIB) // what job_help copies before its caller looks for signals
// A long copy is nearly done when this much is left, which takes a tenth of a millisecond or two.
#define LONG_COPY (8 * MIB)
#define LAST_PART (2 * MIB)

// A sender never reads its bytes again. Whoever copies out of the arena is about to.
static const uint64_t streams_from[] = {[GATHER] = 256 * KIB, [SCATTER] = 16 * MIB};

struct Job {
	Node queued; // while it has bytes to claim
	Pieces pieces;
	Direction direction;
	Cursor unclaimed;
	uint64_t size, left, copied;
	int working, threads; // how many copy now, and how many may
	bool help_promised, nearly_done;
	void (*ended)(void *);
	void *argument;
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t work;
	Node jobs;
	int threads, limit;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER, .jobs = {&pool.jobs, &pool.jobs}};

void copy_pool_after_fork(void) {
	pthread_mutex_init(&pool.lock, NULL);
	pthread_cond_init(&pool.work, NULL);
	node_init(&pool.jobs);
	pool.threads = pool.limit = 0;
}

static void advance(Cursor *c, uint64_t size) {
	for (size += c->done; size && size >= c->next->size; c->next++) size -= c->next->size;
	c->done = size;
}

static bool has_ended(const Job *job) {
	return !job->left && !job->working && !job->help_promised;
}

// work copies one chunk, and lets go of the lock meanwhile.
static uint64_t work(Job *job) {
	uint64_t share = job->left / (job->threads + 1) & -MIN_CHUNK;
	uint64_t size = MIN(MIN(MAX(share, MIN_CHUNK), MAX_CHUNK), job->left);
	Cursor from = job->unclaimed;
	advance(&job->unclaimed, size);
	job->left -= size;
	job->working++;
	unlink_node(&job->queued);
	if (job->left) link_before(&pool.jobs, &job->queued);

	pthread_mutex_unlock(&pool.lock);
	copy_range(from, size, job->direction, job->size >= streams_from[job->direction]);
	pthread_mutex_lock(&pool.lock);

	job->working--;
	job->copied += size;
	if (has_ended(job) && job->ended) job->ended(job->argument);
	return size;
}

static Job *next_job(void) {
	EACH(Job, job, &pool.jobs, queued)
		if (job->working < job->threads) return job;
	return NULL;
}

static void *serve(void *unused) {
	pthread_setname_np(pthread_self(), "tensorferry-cp");
	pthread_mutex_lock(&pool.lock);
	for (;;) {
		Job *job = next_job();
		if (job)
			work(job);
		else
			pthread_cond_wait(&pool.work, &pool.lock);
	}
	return unused;
}

static int count_cores(void) {
	cpu_set_t allowed;
	return sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_THREADS : CPU_COUNT(&allowed);
}

static uint64_t total_size(const Pieces *pieces) {
	uint64_t size = 0;
	for (size_t i = 0; i < pieces->count; i++) size += pieces->at[i].size;
	return size;
}

Job *job_start(Pieces *pieces, Direction direction, bool helped, void (*ended)(void *), void *argument) {
	Job *job = zeroed(sizeof *job);
	*job = (Job){.pieces = *pieces, .direction = direction, .ended = ended, .argument = argument};
	*pieces = (Pieces){0};
	node_init(&job->queued);
	job->unclaimed = cursor_over(&job->pieces);
	job->left = job->size = total_size(&job->pieces);

	pthread_mutex_lock(&pool.lock);
	if (!pool.limit) pool.limit = MIN(count_cores(), MAX_THREADS);
	job->threads = MIN(MAX(job->size / PER_THREAD, 1), (uint64_t)pool.limit);
	if (job->left) link_before(&pool.jobs, &job->queued);
	int helpers = job->threads - helped;
	while (pool.threads < helpers && in_background(serve, NULL)) pool.threads++;
	while (!helped && !pool.threads && job->left) work(job); // the process may start no thread
	pthread_mutex_unlock(&pool.lock);
	while (helpers--) pthread_cond_signal(&pool.work);
	return job;
}

void job_promise_help(Job *job) {
	pthread_mutex_lock(&pool.lock);
	job->help_promised = true;
	pthread_mutex_unlock(&pool.lock);
}

bool job_help(Job *job) {
	pthread_mutex_lock(&pool.lock);
	for (uint64_t done = 0; job->left && done < TURN;) done += work(job);
	// The others have a chunk each, which ends sooner than this thread could sleep and wake.
	while (!job->left && job->working) {
		pthread_mutex_unlock(&pool.lock);
		sched_yield();
		pthread_mutex_lock(&pool.lock);
	}
	job->help_promised = false;
	bool ended = has_ended(job);
	pthread_mutex_unlock(&pool.lock);
	return ended;
}

bool job_help_until_nearly_done(Job *job) {
	if (job->size < LONG_COPY || job->nearly_done) {
		job_help(job);
		return false;
	}
	pthread_mutex_lock(&pool.lock);
	for (uint64_t done = 0; job->left > LAST_PART && done < TURN;) done += work(job);
	job->nearly_done = job->left <= LAST_PART;
	job->help_promised = false;
	pthread_mutex_unlock(&pool.lock);
	return job->nearly_done;
}

void job_stop(Job *job) {
	pthread_mutex_lock(&pool.lock);
	job->left = 0;
	unlink_node(&job->queued);
	pthread_mutex_unlock(&pool.lock);
}

bool job_has_ended(Job *job) {
	pthread_mutex_lock(&pool.lock);
	bool ended = has_ended(job);
	pthread_mutex_unlock(&pool.lock);
	return ended;
}

uint64_t job_copied(Job *job) {
	pthread_mutex_lock(&pool.lock);
	uint64_t copied = job->copied;
	pthread_mutex_unlock(&pool.lock);
	return copied;
}

void job_free(Job *job) {
	CLEAR(job->pieces);
	free(job);
}

void copy_now(Pieces *pieces, Direction direction) {
	uint64_t size = total_size(pieces);
	if (size < 2 * PER_THREAD) {
		copy_range(cursor_over(pieces), size, direction, size >= streams_from[direction]);
		CLEAR(*pieces);
		return;
	}
	Job *job = job_start(pieces, direction, true, NULL, NULL);
	while (!job_help(job)) continue;
	job_free(job);
}
