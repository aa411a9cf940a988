// Sets of address ranges.

#include "fake.h"

// seek returns the index of the first range that ends after address.
static size_t seek(const struct set *set, uintptr_t address) {
	size_t low = 0, high = set->count;
	while (low < high) {
		size_t middle = (low + high) / 2;
		if (set->at[middle].end > address)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

struct range *overlap(const struct set *set, uintptr_t address, size_t size) {
	size_t i = seek(set, address);
	if (i == set->count) return NULL;
	struct range *r = &set->at[i];
	return r->start <= address || r->start - address < size ? r : NULL;
}

struct range *starting_at(const struct set *set, uintptr_t address) {
	struct range *r = overlap(set, address, 1);
	return r && r->start == address ? r : NULL;
}

void insert(struct set *set, struct range r) {
	static uint64_t buffers;
	r.buffer_id = ++buffers;
	size_t i = seek(set, r.start);
	set->at = must(realloc(set->at, (set->count + 1) * sizeof r));
	memmove(&set->at[i + 1], &set->at[i], (set->count++ - i) * sizeof r);
	set->at[i] = r;
}

void erase(struct set *set, struct range *r) {
	memmove(r, r + 1, (size_t)(set->at + --set->count - r) * sizeof *r);
}
