package arena

import (
	"cmp"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/shm"
)

// Defaults for the zero values of a [Config].
const (
	DefaultCapacity    = 4 << 30
	DefaultSegmentSize = 256 << 20
	DefaultSpillAfter  = 100 * time.Millisecond

	defaultRetireAfter = 30 * time.Second
)

// Config describes an arena. Zero values take defaults.
type Config struct {
	// Name labels the segments, as "tensorferry:"+Name in /proc/PID/maps.
	Name string
	// Capacity bounds the sum of the memory segments.
	Capacity int64
	// SegmentSize is the step in which the arena grows. An item larger than
	// this gets a segment of its own.
	SegmentSize int64
	// FirstSegment, if it is less than SegmentSize, is the size with which the
	// arena starts. Each step then doubles the arena, until it is SegmentSize.
	FirstSegment int64
	// SpillDir is the directory for spill files. Without one nothing spills.
	SpillDir string
	// SpillAfter is how long a request waits for memory before it spills.
	SpillAfter time.Duration
	// RetireAfter is how long a memory segment stays empty before it is given
	// back, 30 s by default. One segment of the first one's size is always kept.
	RetireAfter time.Duration
	// GrowAhead adds a segment before it is needed: when less is free than a
	// quarter of one, or than the last reservation took.
	GrowAhead bool
	// Node, unless nil, is the NUMA node whose memory the segments prefer.
	Node *int

	// OnAdd is called for each new segment before any of it is handed out. If
	// it fails, the segment is closed without a call of OnRetire.
	OnAdd func(*Segment) error
	// OnRetire is called before a segment is punched out and closed, and for
	// each segment left at Close, which is closed but not punched.
	//
	// The hooks run one at a time, never under the arena's lock. They must not
	// call Reserve, ReserveNow or Close.
	OnRetire func(*Segment)
}

// A Segment is a piece of the arena. The arena owns it; it is valid from OnAdd
// until OnRetire returns.
type Segment struct {
	// ID counts from 1 and is never reused.
	ID uint32
	// Spilled tells a spill file from memory.
	Spilled bool
	*shm.Segment
}

// resolve checks c and fills in the defaults.
func (c Config) resolve() (Config, error) {
	c.Capacity = cmp.Or(c.Capacity, DefaultCapacity)
	c.SegmentSize = min(cmp.Or(c.SegmentSize, DefaultSegmentSize), c.Capacity)
	c.FirstSegment = min(cmp.Or(c.FirstSegment, c.SegmentSize), c.SegmentSize)
	c.SpillAfter = cmp.Or(c.SpillAfter, DefaultSpillAfter)
	c.RetireAfter = cmp.Or(c.RetireAfter, defaultRetireAfter)
	switch {
	case c.Capacity < Align:
		return c, fmt.Errorf("arena: the capacity is %d bytes, but must be at least %d", c.Capacity, Align)
	case c.SegmentSize < Align:
		return c, fmt.Errorf("arena: the segment size is %d bytes, but must be at least %d", c.SegmentSize, Align)
	case c.FirstSegment < Align:
		return c, fmt.Errorf("arena: the first segment is %d bytes, but must be at least %d", c.FirstSegment, Align)
	case c.SpillAfter < 0:
		return c, fmt.Errorf("arena: the time before spilling is negative: %v", c.SpillAfter)
	case c.RetireAfter < 0:
		return c, fmt.Errorf("arena: the time before retiring a segment is negative: %v", c.RetireAfter)
	case c.SpillDir == "":
		return c, nil
	}
	probe, err := shm.CreateSpill(c.SpillDir, Align)
	if err != nil {
		return c, fmt.Errorf("arena: cannot spill to %s: %w", c.SpillDir, err)
	}
	return c, probe.Close()
}
