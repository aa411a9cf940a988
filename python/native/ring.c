#include "ring.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HEADERS_SIZE = 4096, FILE_SIZE = HEADERS_SIZE + 2 * RING_SIZE };
enum { OUT, IN }; // the directions
enum { AWAKE, ON_SOCKET, ON_FUTEX }; // how a reader sleeps

typedef struct {
	_Alignas(128) _Atomic uint64_t written;
	_Alignas(128) _Atomic uint64_t read;
	_Alignas(128) _Atomic uint32_t reader_sleeps; // also a futex
	_Alignas(128) _Atomic uint32_t writer_waits; // also a futex
} Header;

static Header *header_of(const Rings *r, int direction) {
	return (Header *)r->memory + direction;
}

static char *bytes_of(const Rings *r, int direction) {
	return r->memory + HEADERS_SIZE + direction * RING_SIZE;
}

bool rings_open(Rings *r, int file) {
	struct stat about;
	errno = EINVAL;
	if (fstat(file, &about) || about.st_size < FILE_SIZE) return false;
	void *at = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
	if (at != MAP_FAILED) *r = (Rings){.memory = at};
	return at != MAP_FAILED;
}

void rings_close(Rings *r) {
	if (r->memory) munmap(r->memory, FILE_SIZE);
	r->memory = NULL;
}

// take clears a flag, and returns what it was.
static uint32_t take(_Atomic uint32_t *flag) {
	return *flag ? atomic_exchange(flag, 0) : 0;
}

ssize_t rings_read(Rings *r, char into[static RING_SIZE], bool *wake) {
	Header *h = header_of(r, IN);
	uint64_t size = h->written - r->read, at = r->read % RING_SIZE, first = MIN(size, RING_SIZE - at);
	if (!size || size > RING_SIZE) return size ? -1 : 0;
	memcpy(into, bytes_of(r, IN) + at, first);
	memcpy(into + first, bytes_of(r, IN), size - first);
	r->read += size;
	h->read = r->read;
	*wake = take(&h->writer_waits);
	if (*wake) syscall(SYS_futex, &h->writer_waits, FUTEX_WAKE, 1);
	return size;
}

static size_t room(const Rings *r) {
	return RING_SIZE - (r->written - r->seen);
}

static bool check_reader(Rings *r) {
	uint64_t read = header_of(r, OUT)->read;
	if (r->written - read > RING_SIZE) return false;
	r->seen = read;
	return true;
}

ssize_t rings_write(Rings *r, const char *bytes, size_t size, bool *wake) {
	Header *h = header_of(r, OUT);
	if (room(r) < size && !check_reader(r)) return -1;
	if (!room(r)) {
		h->writer_waits = 1;
		if (!check_reader(r)) return -1;
	}
	size = MIN(size, room(r));
	if (!size) return 0;
	size_t at = r->written % RING_SIZE, first = MIN(size, RING_SIZE - at);
	memcpy(bytes_of(r, OUT) + at, bytes, first);
	memcpy(bytes_of(r, OUT), bytes + first, size - first);
	r->written += size;
	h->written = r->written;
	uint32_t sleeps = take(&h->reader_sleeps);
	if (sleeps == ON_FUTEX) syscall(SYS_futex, &h->reader_sleeps, FUTEX_WAKE, 1);
	*wake = sleeps == ON_SOCKET;
	return size;
}

bool rings_have_bytes(const Rings *r) {
	return r->memory && header_of(r, IN)->written != header_of(r, IN)->read;
}

bool rings_must_wake(const Rings *r) {
	if (r->memory) atomic_compare_exchange_strong(&header_of(r, IN)->reader_sleeps, &(uint32_t){AWAKE}, ON_SOCKET);
	return !rings_have_bytes(r);
}

void rings_need_not_wake(const Rings *r) {
	if (r->memory) take(&header_of(r, IN)->reader_sleeps);
}

void rings_sleep(const Rings *r, const _Atomic bool *woken, int64_t until) {
	_Atomic uint32_t *sleeps = &header_of(r, IN)->reader_sleeps;
	*sleeps = ON_FUTEX;
	struct timespec span = span_until(until);
	if (!rings_have_bytes(r) && !*woken) syscall(SYS_futex, sleeps, FUTEX_WAIT, ON_FUTEX, &span);
	take(sleeps);
}

void rings_wake(const Rings *r) {
	_Atomic uint32_t *sleeps = r->memory ? &header_of(r, IN)->reader_sleeps : NULL;
	if (sleeps && atomic_compare_exchange_strong(sleeps, &(uint32_t){ON_FUTEX}, AWAKE))
		syscall(SYS_futex, sleeps, FUTEX_WAKE, 1);
}
