// Space that the worker lends ahead.

#include "connection.h"

static void drop_first(Connection *c, size_t count) {
	if (!count) return;
	for (size_t i = 0; i < count; i++) mapping_release(c->leases.at[i].mapping);
	c->leases.count -= count;
	memmove(c->leases.at, c->leases.at + count, c->leases.count * sizeof(Lease));
}

void lease_add(Connection *c, uint64_t id, Mapping *mapping, uint64_t offset, uint64_t size) {
	PUSH(c->leases, (Lease){id, offset, offset + size, mapping_retain(mapping)});
	c->last_lease = id;
}

Lease *lease_find(Connection *c, uint64_t span) {
	// A later send could take the very space that an earlier one waits for.
	for (size_t i = 0; !c->unplaced && i < c->leases.count; i++) {
		if (c->leases.at[i].end - c->leases.at[i].next < span) continue;
		drop_first(c, i);
		return c->leases.at;
	}
	return NULL;
}

void leases_give_back(Connection *c) {
	c->recalled = c->leasing;
	if (c->leasing) return;
	drop_first(c, c->leases.count);
	post(c, RETURN, "u", c->last_lease);
}
