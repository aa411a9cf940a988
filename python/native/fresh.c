#include "fresh.h"

#include <sys/mman.h>
#include <unistd.h>

// NumPy asks for huge pages from the same size on. A smaller tensor may not span one.
#define WORTH_HUGE_PAGES (4 * MIB)
// glibc adapts to blocks of up to 32 MiB, with their headers and rounded up to pages.
#define MAX_ADAPTED (32 * MIB - 128 * KIB)

static void ask_for_huge_pages(uintptr_t start, uint64_t size) {
	uintptr_t page = getpagesize(), first = (start + page - 1) & -page, end = (start + size) & -page;
	madvise((void *)first, end - first, MADV_HUGEPAGE); // a kernel without them refuses, which is harmless
}

// glibc keeps freed memory for reuse up to twice the largest block that the program has freed. A pass
// of many tensors exceeds that, so its pages would go back to the kernel and be faulted in anew each
// time. Freeing one untouched block has glibc treat the pass like a single tensor of that size.
static void keep_for_reuse(uint64_t size) {
	static uint64_t largest = 128 * KIB; // where glibc begins
	size = MIN(size, MAX_ADAPTED);
	if (size <= largest) return;
	largest = size;
	void *volatile block = malloc(size);
	free(block);
}

void prepare_fresh(const Pieces *targets) {
	uint64_t total = 0;
	for (size_t i = 0; i < targets->count; i++) {
		const Piece *piece = &targets->at[i];
		if (!piece->pattern && piece->size >= WORTH_HUGE_PAGES) ask_for_huge_pages(piece->spread, piece->size);
		if (piece->size <= MAX_ADAPTED) total += piece->size;
	}
	keep_for_reuse(total);
}
