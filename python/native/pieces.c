#include "copy.h"
#include "wire.h"

Piece cut_piece(Piece piece, uint64_t offset, uint64_t size) {
	piece.position += offset;
	piece.skip += offset;
	piece.dense += offset;
	piece.size = size;
	piece.starts_tensor &= !offset;
	return piece;
}

void add_piece(Pieces *pieces, Piece p) {
	Piece *last = pieces->count ? &pieces->at[pieces->count - 1] : NULL;
	if (last && !last->pattern && !p.pattern && last->position + last->size == p.position &&
	    last->dense + last->size == p.dense && last->spread + last->skip + last->size == p.spread + p.skip)
		last->size += p.size;
	else
		PUSH(*pieces, p);
}

void pattern_extent(const Pattern *pattern, int64_t *low, int64_t *high) {
	*low = 0;
	*high = pattern->run;
	for (int i = 0; i < pattern->rank; i++) {
		int64_t reach = (pattern->dimensions[i].count - 1) * pattern->dimensions[i].stride;
		*(reach < 0 ? low : high) += reach;
	}
}

void place_pieces(Pieces *out, const Pieces *pieces, const Runs *runs) {
	size_t r = 0;
	for (size_t i = 0; i < pieces->count; i++) {
		for (Piece rest = pieces->at[i]; rest.size;) {
			while (r + 1 < runs->count && runs->at[r + 1].position <= rest.position) r++;
			uint64_t room = r + 1 < runs->count ? runs->at[r + 1].position - rest.position : rest.size;
			Piece part = cut_piece(rest, 0, MIN(rest.size, room));
			part.dense = runs->at[r].address + (rest.position - runs->at[r].position);
			add_piece(out, part);
			rest = cut_piece(rest, part.size, rest.size - part.size);
		}
	}
}

void lay_out(Pieces *out, Cursor *from, uintptr_t buffer, uint64_t room) {
	for (uint64_t used = 0; from->next < from->end;) {
		Piece rest = cut_piece(*from->next, from->done, from->next->size - from->done);
		if (rest.starts_tensor) used = aligned(used);
		if (used >= room) return;
		Piece part = cut_piece(rest, 0, MIN(rest.size, room - used));
		part.dense = buffer + used;
		add_piece(out, part);
		used += part.size;
		from->done += part.size;
		if (part.size == rest.size) *from = (Cursor){from->next + 1, from->end, 0};
	}
}

uint64_t laid_size(const Pieces *pieces) {
	uint64_t used = 0;
	for (size_t i = 0; i < pieces->count; i++)
		used = (pieces->at[i].starts_tensor ? aligned(used) : used) + pieces->at[i].size;
	return aligned(used);
}
