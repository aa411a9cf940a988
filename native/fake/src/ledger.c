// The device memory that all processes use together.
//
// The ledger is an empty file. An allocation is a range of offsets in it, as
// long as the allocation and at a random place, on which its exporter and each
// importer hold a read lock. The kernel drops a dead process's locks, so what
// is locked is what a driver would keep.

#include "fake.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

// Each GPU has this many offsets.
#define SPAN ((uint64_t)1 << 59)

static int ledger(void) {
	static int fd = -1;
	if (fd >= 0) return fd;
	if (counters_path) {
		char path[4096];
		snprintf(path, sizeof path, "%s.memory", counters_path);
		fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	}
	if (fd < 0) fd = memfd_create("fake-cuda-ledger", MFD_CLOEXEC);
	return fd;
}

uint64_t new_account(int device) {
	return (uint64_t)device * SPAN + random_number() % (SPAN - DEVICE_MEMORY);
}

// These locks are the process's, so a forked child has none of them.
static void set_lock(const struct range *r, short type) {
	struct flock lock = {.l_type = type, .l_start = (off_t)r->account, .l_len = (off_t)(r->end - r->start)};
	fcntl(ledger(), F_SETLK, &lock);
}

void charge(const struct range *r) {
	set_lock(r, F_RDLCK);
}

void discharge(const struct range *r) {
	set_lock(r, F_UNLCK);
}

static size_t locked(off_t start, off_t end) {
	// Unlike F_GETLK, this finds the caller's own locks too.
	struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
	if (start >= end || fcntl(ledger(), F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK) return 0;
	return locked(start, lock.l_start) + (size_t)lock.l_len + locked(lock.l_start + lock.l_len, end);
}

size_t bytes_in_use(int device) {
	return locked((off_t)(device * SPAN), (off_t)((device + 1) * SPAN));
}

// A GPU's claim is a byte past the offsets of all allocations.
bool claim_gpu(int device, bool wanted) {
	struct flock lock = {
		.l_type = wanted ? F_WRLCK : F_UNLCK, .l_start = (off_t)(MAX_DEVICES * SPAN) + device, .l_len = 1};
	return !fcntl(ledger(), F_SETLK, &lock);
}
