package wire

import (
	"bytes"
	"fmt"
)

// A model's steps repeat their tables, so each direction of a connection has slots for some. Specs
// are whole words, which leaves room for a mark: one more byte after them is the number of a slot.
// If there are specs before it, the table goes into that slot. Alone, it stands for the slot's table.
const (
	tableSlots = 16
	// A smaller table is not worth a slot, and a larger one may not take one.
	minKnownTable = 256
	maxKnownTable = 128 << 10
)

// knownTables are the slots of one direction. Their tables are replaced, but never changed.
type knownTables struct {
	slots [tableSlots]Table
	next  byte // the slot that the sender fills next
}

func (t Table) size() int { return len(t.Names) + len(t.Specs) }

func (t Table) clone() Table { return Table{bytes.Clone(t.Names), bytes.Clone(t.Specs)} }

func (t Table) equal(other Table) bool {
	return len(t.Specs) == len(other.Specs) && bytes.Equal(t.Names, other.Names) && bytes.Equal(t.Specs, other.Specs)
}

// mayKeep reports whether a sender should use a slot for a table. The slots may be nil.
func (k *knownTables) mayKeep(t Table) bool {
	return k != nil && t.size() >= minKnownTable && t.size() <= maxKnownTable && len(t.Specs) > 0 && len(t.Specs)%8 == 0
}

// keep returns a table's slot, and what the sender must still send of the table.
func (k *knownTables) keep(t Table) (slot byte, rest Table) {
	for back := range byte(tableSlots) { // the latest is the likeliest
		if slot := (k.next - 1 - back) % tableSlots; k.slots[slot].equal(t) {
			return slot, Table{}
		}
	}
	slot = k.next % tableSlots
	k.next++
	k.slots[slot] = t.clone()
	return slot, t
}

// resolve takes the mark off a table that has one, and fills or reads its slot.
func (k *knownTables) resolve(t *Table) error {
	slot := t.Specs[len(t.Specs)-1]
	t.Specs = t.Specs[:len(t.Specs)-1]
	switch {
	case slot >= tableSlots:
		return fmt.Errorf("it names slot %d of the %d for tables", slot, tableSlots)
	case t.size() > maxKnownTable:
		return fmt.Errorf("a table of %d bytes is above the limit of %d for a slot", t.size(), maxKnownTable)
	case len(t.Specs) > 0:
		k.slots[slot] = t.clone()
	case k.slots[slot].Specs == nil:
		return fmt.Errorf("it names slot %d, which has no table", slot)
	}
	*t = k.slots[slot]
	return nil
}
