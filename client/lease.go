package client

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// leases is the space that the worker has lent ahead, which saves a small send
// the round trip for its reservation.
type leases struct {
	// unplaced counts sends that took the round trip and have not been written.
	// A later send must not use a lease meanwhile: waiting behind one of them,
	// it could hold the very space that the earlier one needs.
	unplaced atomic.Int32

	// mu is held from taking space to posting its Send, so that space is used
	// in order and is never returned while it is being written.
	mu   sync.Mutex
	open []wire.Lend // Offset and Size are what is left
	last uint64      // the id of the newest

	place [wire.PlaceSize]byte // of the batch that has taken space last
}

// take finds the batch its place in the first lease that has room.
func (l *leases) take(b *sender.Batch) bool {
	first := slices.IndexFunc(l.open, func(lease wire.Lend) bool { return lease.Size >= b.Span })
	if first < 0 {
		return false
	}
	l.open = slices.Delete(l.open, 0, first)
	lease := &l.open[0]
	wire.Places(l.place[:]).Set(0, lease.Segment, lease.Offset)
	b.Frame.Lease, b.Frame.Offset, b.Frame.End = lease.ID, lease.Offset, lease.Offset+b.Span
	lease.Offset += b.Span
	lease.Size -= b.Span
	return true
}

func (l *leases) add(f *wire.Lend) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = append(l.open, *f)
	l.last = f.ID
}

func (l *leases) returnAll(conn *sock.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = l.open[:0]
	conn.Post(&wire.Return{Lease: l.last})
}
