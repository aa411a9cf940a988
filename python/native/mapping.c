// Mapping segments, and the workers that they come from.

#include "hold.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// Older C libraries lack these. They came with Linux 5.14 and 5.13.
enum { POPULATE_READ = 22, REMAP_AND_KEEP = 4 };

// On shared memory this gives writable pages too, so that no copy meets a page fault.
static void *populate(void *mapping) {
	Mapping *m = mapping;
	for (size_t done = 0; done < m->size && m->references > 1; done += 4 * MIB)
		madvise(m->at + done, MIN(m->size - done, 4 * MIB), POPULATE_READ);
	mapping_release(m);
	return NULL;
}

static char *map(int fd, size_t size, int protection, int flags) {
	void *at = mmap(NULL, size, protection, flags, fd, 0);
	return at == MAP_FAILED ? NULL : at;
}

// Many GPUs pin only writable pages, and a mapping can become so only if its file was opened so.
static char *map_for_reading(int fd, size_t size) {
	char path[32];
	snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
	int reopened = open(path, O_RDWR | O_CLOEXEC);
	char *at = map(reopened < 0 ? fd : reopened, size, PROT_READ, MAP_SHARED);
	if (reopened >= 0) close(reopened);
	return at;
}

Mapping *mapping_open(int fd, size_t size, bool writable) {
	struct stat file;
	if (fstat(fd, &file) || (uint64_t)file.st_size < size) {
		PyErr_Format(py.Error, "a segment of %zu bytes came with a shorter file", size);
		return NULL;
	}
	char *at = writable ? map(fd, size, PROT_READ | PROT_WRITE, MAP_SHARED) : map_for_reading(fd, size);
	if (!at) {
		PyErr_Format(py.Error, "a segment of %zu bytes cannot be mapped: %s", size, strerror(errno));
		return NULL;
	}
	int seals = fcntl(fd, F_GET_SEALS);
	Mapping *m = zeroed(sizeof *m);
	*m = (Mapping){.references = 1, .at = at, .size = size, .writable = writable, .forks = forks};
	m->spilled = seals < 0 || !(seals & F_SEAL_SHRINK);
	if (writable) {
		// A child must not be able to write where the worker knows of no writer.
		madvise(at, size, MADV_DONTFORK);
		if (!in_background(populate, mapping_retain(m))) mapping_release(m);
	}
	m->private = map(fd, size, PROT_READ, MAP_PRIVATE);
	return m;
}

Mapping *mapping_retain(Mapping *m) {
	m->references++;
	return m;
}

static void *unmap(void *mapping) {
	Mapping *m = mapping;
	bool inherited = m->forks != forks;
	if (!(m->writable && inherited)) munmap(m->at, m->size);
	if (m->private) munmap(m->private, m->size);
	if (m->pin && !inherited) m->unpin(m->pin);
	free(m);
	return NULL;
}

// Unmapping takes milliseconds, and unpinning waits for all of the GPU's work.
void mapping_release(Mapping *m) {
	if (m && !--m->references && !in_background(unmap, m)) unmap(m);
}

char *map_privately(const Mapping *m, const char *at, size_t size) {
	if (!m->private) return NULL;
	size_t page = getpagesize(), slack = (uintptr_t)at % page, length = (slack + size + page - 1) / page * page;
	char *pages = mremap(m->private + (at - slack - m->at), length, length, MREMAP_MAYMOVE | REMAP_AND_KEEP, NULL);
	if (pages == MAP_FAILED) return NULL;
	if (!mprotect(pages, length, PROT_READ | PROT_WRITE)) return pages + slack;
	munmap(pages, length);
	return NULL;
}

void unmap_private(char *at, size_t size) {
	size_t slack = (uintptr_t)at % getpagesize();
	munmap(at - slack, slack + size);
}

Source *source_new(uint64_t id, PyObject *name, uint64_t generation, int pipe) {
	Source *s = zeroed(sizeof *s);
	*s = (Source){.references = 1, .id = id, .generation = generation, .name = Py_NewRef(name), .pipe = pipe};
	return s;
}

void source_close_pipe(Source *s) {
	if (s->pipe >= 0) close(s->pipe);
	s->pipe = -1;
}

void source_release(Source *s) {
	if (!s || --s->references) return;
	source_close_pipe(s);
	source_forget(s);
	Py_DECREF(s->name);
	free(s);
}

void source_retire(Source *s, uint64_t id) {
	for (size_t i = s->segments.count; i--;) {
		if (s->segments.at[i].id != id) continue;
		mapping_release(s->segments.at[i].mapping);
		s->segments.at[i] = s->segments.at[--s->segments.count];
	}
}

void source_forget(Source *s) {
	for (size_t i = 0; i < s->segments.count; i++) mapping_release(s->segments.at[i].mapping);
	CLEAR(s->segments);
}

Mapping *source_locate(const Source *s, uint64_t id, bool writable, uint64_t offset, uint64_t size) {
	for (size_t i = 0; i < s->segments.count; i++) {
		Mapping *m = s->segments.at[i].mapping;
		if (s->segments.at[i].id == id && m->writable == writable && offset <= m->size && size <= m->size - offset)
			return m;
	}
	PyErr_Format(py.Error, "the worker placed %llu bytes outside segment %llu", (unsigned long long)size,
		     (unsigned long long)id);
	return NULL;
}
