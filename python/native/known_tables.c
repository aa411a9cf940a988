// Tables that a connection has carried before, and that travel as the number of their slot.
// internal/wire/known_tables.go is the worker's side.

#include "connection.h"

Table *receive_table(Connection *c, Blob names, Blob specs) {
	if (specs.size % 8 != 1) return table_decode(names, specs);
	uint8_t slot = specs.data[--specs.size];
	if (slot >= TABLE_SLOTS || !(specs.size || c->tables_in[slot])) {
		malformed("it names a table that never came");
		return NULL;
	}
	if (specs.size) {
		Table *table = table_decode(names, specs);
		if (!table) return NULL;
		table_release(c->tables_in[slot]);
		c->tables_in[slot] = table;
	}
	c->tables_in[slot]->references++;
	return c->tables_in[slot];
}

void put_known_table(Connection *c, Blob encoded, size_t names_size, size_t specs_size) {
	for (uint8_t back = 1; back <= TABLE_SLOTS; back++) { // the latest is the likeliest
		uint8_t slot = (uint8_t)(c->next_table - back) % TABLE_SLOTS;
		const Bytes *known = &c->tables_out[slot];
		if (known->count != encoded.size || memcmp(known->at, encoded.data, encoded.size)) continue;
		put_blob(&c->out, "", 0);
		put_blob(&c->out, &slot, 1);
		return;
	}
	uint8_t slot = c->next_table++ % TABLE_SLOTS;
	Bytes *known = &c->tables_out[slot];
	known->count = 0;
	put_raw(known, encoded.data, encoded.size);
	put_raw(known, &slot, 1);
	known->count--;
	put_raw(&c->out, known->at, names_size);
	put_blob(&c->out, known->at + known->count - specs_size, specs_size + 1);
}

void forget_tables(Connection *c) {
	for (size_t slot = 0; slot < TABLE_SLOTS; slot++) {
		table_release(c->tables_in[slot]);
		CLEAR(c->tables_out[slot]);
	}
}
