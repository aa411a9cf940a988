package worker

import (
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// What one client may have at a time. An open import keeps its allocation from
// being freed, even after its owner's death.
const (
	maxAllocations = 256
	maxEvents      = 1024
	maxPulls       = 4096
)

// importer is the device memory and events that one client has shared with the
// worker, and the copies from them. The client's relay calls it, one frame at a time.
type importer struct {
	w       *Worker
	conn    *sock.Conn
	session *core.Session
	open    map[uint64]*imported
	pulling sync.WaitGroup
	closing sync.WaitGroup

	allocations, events, pulls atomic.Int32 // other goroutines only lower these
}

// imported is an allocation or an event. It is closed by its last user.
type imported struct {
	base  cuda.Ptr
	size  int64
	event cuda.Event

	users   atomic.Int32 // the importer's table, and each pull
	replyTo uint64       // the Unimport that waits for it to close, if any
}

func (im *importer) reply(id uint64, err error) {
	im.conn.Post(&wire.Reply{ID: id, Error: wire.AsError(err)})
}

func (im *importer) add(f *wire.Import) error {
	const uuidDigits = 36 // under MIG the prefix differs
	digits := func(uuid string) string { return uuid[max(len(uuid)-uuidDigits, 0):] }
	switch own := im.w.uuid; {
	case own == "":
		return wire.Errorf(wire.Device, "worker %q runs in CPU mode", im.w.name)
	case !strings.EqualFold(digits(own), digits(f.DeviceUUID)):
		return wire.Errorf(wire.Invalid, "the memory is on %.80s, but worker %q runs on %s",
			f.DeviceUUID, im.w.name, own)
	case len(f.Handle) != len(cuda.Handle{}):
		return wire.Errorf(wire.Invalid, "an IPC handle has %d bytes, not %d", len(cuda.Handle{}), len(f.Handle))
	}
	// The driver refuses memory at an address that the client has used before,
	// until what was there has been closed.
	im.closing.Wait()
	count, limit, what := &im.allocations, maxAllocations, "allocations"
	if f.Event {
		count, limit, what = &im.events, maxEvents, "events"
	}
	if im.open[f.ID] != nil {
		return wire.Errorf(wire.Invalid, "import id %d is in use", f.ID)
	} else if int(count.Load()) >= limit {
		return wire.Errorf(wire.TooLarge, "the client has imported %d %s, which is the limit", limit, what)
	}

	x := new(imported)
	var err error
	if f.Event {
		x.event, err = im.w.device.ImportEvent(cuda.Handle(f.Handle))
	} else {
		x.base, x.size, err = im.w.device.Import(cuda.Handle(f.Handle))
	}
	if err != nil {
		return deviceError(err)
	}
	im.open[f.ID] = x
	x.users.Add(1)
	count.Add(1)
	return nil
}

func (im *importer) remove(f *wire.Unimport) {
	x := im.open[f.Import]
	delete(im.open, f.Import)
	if x == nil {
		im.reply(f.ID, nil)
		return
	}
	// Only its last user reads replyTo, and the table is still a user.
	x.replyTo = f.ID
	im.closing.Go(func() { im.unref(x) }) // the driver may wait for other clients' copies
}

func (im *importer) unref(x *imported) {
	if x.users.Add(-1) > 0 {
		return
	}
	var err error
	if x.event != nil {
		x.event.Release()
		im.events.Add(-1)
	} else {
		err = im.w.device.CloseImport(x.base)
		im.allocations.Add(-1)
	}
	if err != nil {
		im.w.log.Warn("cannot close a client's device memory", "cause", err)
	}
	if x.replyTo != 0 {
		im.reply(x.replyTo, deviceError(err))
	}
}

// close waits for the client's copies, whose sends must have been cancelled, and
// closes its imports.
func (im *importer) close() {
	im.pulling.Wait()
	im.closing.Wait()
	for _, x := range im.open {
		im.unref(x)
	}
	im.open = nil
}

func deviceError(err error) error {
	if err == nil {
		return nil
	}
	return wire.Errorf(wire.Device, "%v", err)
}
