// The lock, the background thread, the configuration, call counters and
// injected errors.

#include "fake.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define NAME(name, parameters) #name,
static const char *const names[] = {FAKE_SYMBOLS(NAME) "hinted batch"};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialised, forked;
static __thread enum call running;

int device_count, numa_node, physical[MAX_DEVICES];
bool host_pointers, read_only_pins, exclusive;
bool has_ipc, faults_fire_events, streams_interleave, pageable_waits;
static bool unknown_is_sticky;
static const char *slow_symbols;
uint64_t signal_delay;
const char *counters_path;

// The counters file is an array of these, which processes may share.
static struct counter {
	char name[56];
	uint64_t calls;
} *counters;

static uint64_t own_calls[CALL_COUNT], main_thread_calls[CALL_COUNT];

enum { MAX_INJECTIONS = 16, SLOW_NANOSECONDS = 250000000 };
static struct injection {
	enum call call;
	unsigned long nth; // 0 means every call
	unsigned code;
} injections[MAX_INJECTIONS];
static int injection_count;

static _Noreturn void die(const char *what, const char *detail) {
	fprintf(stderr, "fake CUDA driver: %s: %s\n", what, detail);
	abort();
}

void *must(void *allocated) {
	if (!allocated || allocated == MAP_FAILED) die(names[running], "out of host memory");
	return allocated;
}

uint64_t random_number(void) {
	uint64_t n;
	while (getrandom(&n, sizeof n, 0) != sizeof n) continue;
	return n;
}

static const char *setting(const char *name, const char *otherwise) {
	const char *value = getenv(name);
	return value && *value ? value : otherwise;
}

static void open_counters(const char *path) {
	size_t size = CALL_COUNT * sizeof *counters;
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0 || ftruncate(fd, (off_t)size)) die("cannot write FAKE_CUDA_COUNTERS", path);
	counters = must(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
	close(fd);
	// Last to first, so that a reader who sees the first name sees them all.
	for (int i = CALL_COUNT - 1; i >= 0; i--) strcpy(counters[i].name, names[i]);
}

static void parse_injections(const char *list) {
	while (*list) {
		char name[56];
		struct injection in = {0};
		int length;
		if (injection_count == MAX_INJECTIONS ||
		    sscanf(list, "%55[^:]:%lu:%u%n", name, &in.nth, &in.code, &length) != 3)
			die("FAKE_CUDA_FAIL takes up to 16 of SYMBOL:NTH:CODE", list);
		while (in.call < CALL_COUNT && strcmp(names[in.call], name)) in.call++;
		if (in.call == CALL_COUNT) die("FAKE_CUDA_FAIL names an unknown symbol", name);
		injections[injection_count++] = in;
		list += length + (list[length] == ',');
	}
}

// identify returns the GPU that has an index, or a UUID that starts so, or -1.
static int identify(const char *word, size_t length) {
	int found = -1;
	for (int i = 0; i < device_count; i++) {
		char uuid[48];
		snprintf(uuid, sizeof uuid, "GPU-face0203-0405-0607-0809-0a0b0c0d0e%02x", i & 0xff);
		if (length == 1 && *word == '0' + i) return i;
		if (length <= strlen("GPU-") || strncmp(word, uuid, length)) continue;
		if (found >= 0) return -1;
		found = i;
	}
	return found;
}

// As in the driver, the list ends at the first word that names no one GPU, and
// a GPU that is named twice hides them all.
static void choose_visible(const char *list) {
	for (int i = 0; i < device_count; i++) physical[i] = i;
	if (!list) return;
	int count = 0;
	for (unsigned seen = 0;; list++) {
		size_t length = strcspn(list, ",");
		int gpu = identify(list, length);
		if (gpu < 0) break;
		if (seen & 1u << gpu) {
			count = 0;
			break;
		}
		seen |= 1u << gpu;
		physical[count++] = gpu;
		list += length;
		if (!*list) break;
	}
	device_count = count;
}

static void before_fork(void) {
	pthread_mutex_lock(&lock);
}

static void after_fork(void) {
	pthread_mutex_unlock(&lock);
}

static void in_child(void) {
	forked = initialised;
	after_fork();
}

__attribute__((constructor)) static void configure(void) {
	const char *devices = setting("FAKE_CUDA_DEVICES", "1");
	device_count = atoi(devices);
	if (device_count < 0 || device_count > MAX_DEVICES)
		die("FAKE_CUDA_DEVICES must be 0 to 8", devices);
	choose_visible(getenv("CUDA_VISIBLE_DEVICES"));
	host_pointers = atoi(setting("FAKE_CUDA_HOST_POINTERS", "1"));
	has_ipc = !atoi(setting("FAKE_CUDA_NO_IPC", "0"));
	read_only_pins = atoi(setting("FAKE_CUDA_READ_ONLY_PINS", "1"));
	exclusive = atoi(setting("FAKE_CUDA_EXCLUSIVE", "0"));
	faults_fire_events = atoi(setting("FAKE_CUDA_FAULTS_FIRE", "0"));
	unknown_is_sticky = atoi(setting("FAKE_CUDA_STICKY_UNKNOWN", "0"));
	streams_interleave = atoi(setting("FAKE_CUDA_INTERLEAVE", "0"));
	pageable_waits = atoi(setting("FAKE_CUDA_PAGEABLE_WAITS", "0"));
	slow_symbols = must(strdup(setting("FAKE_CUDA_SLOW", "")));
	numa_node = atoi(setting("FAKE_CUDA_NUMA_NODE", "-1"));
	signal_delay = 1000 * strtoull(setting("FAKE_CUDA_EVENT_DELAY_US", "5000"), NULL, 10);
	parse_injections(setting("FAKE_CUDA_FAIL", ""));
	const char *path = setting("FAKE_CUDA_COUNTERS", NULL);
	if (path) open_counters(counters_path = must(strdup(path)));
	pthread_atfork(before_fork, after_fork, in_child);
}

CUresult refuse(CUresult code, const char *why) {
	fprintf(stderr, "fake CUDA driver: %s: %s\n", names[running], why);
	return code;
}

CUresult lose(CUcontext ctx, CUresult code) {
	ctx->lost = code;
	drop_work(ctx);
	return code;
}

CUresult fault(CUcontext ctx, const char *why) {
	return lose(ctx, refuse(CUDA_ERROR_ILLEGAL_ADDRESS, why));
}

static CUresult inject(CUresult code) {
	if (!code) return IGNORED;
	CUcontext ctx = current();
	if (!ctx) return code;
	if (code == CUDA_ERROR_ILLEGAL_ADDRESS || code == CUDA_ERROR_LAUNCH_FAILED ||
	    code == CUDA_ERROR_ECC_UNCORRECTABLE || (code == CUDA_ERROR_UNKNOWN && unknown_is_sticky))
		return lose(ctx, code);
	// A real sync fails only once the work has ended, one way or another.
	if (running == CALL_cuStreamSynchronize) drop_work(ctx);
	return code;
}

void count_call(enum call call) {
	own_calls[call]++;
	main_thread_calls[call] += gettid() == getpid();
	if (counters) __atomic_fetch_add(&counters[call].calls, 1, __ATOMIC_SEQ_CST);
}

long fake_calls(const char *symbol, int main_thread) {
	for (int i = 0; i < CALL_COUNT; i++)
		if (!strcmp(names[i], symbol)) return (long)(main_thread ? main_thread_calls : own_calls)[i];
	return -1;
}

CUresult enter(enum call call, enum need need) {
	pthread_mutex_lock(&lock);
	if (strstr(slow_symbols, names[call])) sleep_unlocked(SLOW_NANOSECONDS);
	running = call;
	count_call(call);
	uint64_t nth = own_calls[call];

	if (forked && (need >= NEED_INIT || call == CALL_cuInit))
		return refuse(CUDA_ERROR_NOT_INITIALIZED, "the process was forked after cuInit");
	if (need >= NEED_INIT && !initialised)
		return refuse(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
	if (need == NEED_CONTEXT) {
		CUcontext ctx = current();
		if (!ctx) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
		if (!ctx->references)
			return refuse(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
		if (ctx->lost) return ctx->lost;
	}
	for (struct injection *in = injections; in < injections + injection_count; in++)
		if (in->call == call && (!in->nth || in->nth == nth)) return inject(in->code);
	return CUDA_SUCCESS;
}

void leave(const CUresult *unused) {
	(void)unused;
	pthread_mutex_unlock(&lock);
}

void sleep_unlocked(uint64_t nanoseconds) {
	struct timespec span = {(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
	pthread_mutex_unlock(&lock);
	nanosleep(&span, NULL);
	pthread_mutex_lock(&lock);
}

static pthread_cond_t woken = PTHREAD_COND_INITIALIZER;
static bool (*background_step)(void);

static void *background(void *unused) {
	pthread_mutex_lock(&lock);
	running = CALL_cuEventRecord;
	for (;;) {
		while (background_step()) sleep_unlocked(POLL_NANOSECONDS);
		pthread_cond_wait(&woken, &lock);
	}
	return unused;
}

void wake_background(bool (*step)(void)) {
	if (!background_step) {
		background_step = step;
		// The thread inherits this mask, so it takes no signal from the program.
		sigset_t all, old;
		sigfillset(&all);
		pthread_sigmask(SIG_SETMASK, &all, &old);
		pthread_t thread;
		if (pthread_create(&thread, NULL, background, NULL)) must(NULL);
		pthread_detach(thread);
		pthread_sigmask(SIG_SETMASK, &old, NULL);
	}
	pthread_cond_signal(&woken);
}

CUresult cuInit(unsigned flags) {
	ENTER(cuInit, NEED_NOTHING);
	if (flags) return refuse(CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
	if (!device_count) return CUDA_ERROR_NO_DEVICE;
	initialised = true;
	return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
	ENTER(cuDriverGetVersion, NEED_NOTHING);
	*version = FAKE_CUDA_VERSION;
	return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
	ENTER(cuGetErrorName, NEED_NOTHING);
#define MATCH(error, value) \
	if (code == error) { \
		*name = #error; \
		return CUDA_SUCCESS; \
	}
	FAKE_ERRORS(MATCH)
	*name = NULL;
	return CUDA_ERROR_INVALID_VALUE;
}
