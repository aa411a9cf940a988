package core_test

import (
	"errors"
	"slices"
	"strconv"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// player is a client that keeps to the protocol, and checks what it is told.
type player struct {
	*world
	side    int
	node    *coretest.Node
	session *core.Session
	box     coretest.Box
	state   playerState
	lastID  uint64

	sends     map[uint64]*sent
	waits     map[uint64]string // open requests, and the channel of a Recv
	undone    map[uint64]bool   // those of them that it has abandoned
	views     map[uint64]*view
	leases    []wire.Lend
	lastLease uint64
}

type playerState int

const (
	open playerState = iota
	leaving
	dismissed
	gone
)

// sent is a send that awaits its last answer, or whose space the client may write.
type sent struct {
	frame    *wire.Send
	routes   []routeID
	tensors  []region
	bare     bool // only its Reserve has been sent
	keptAs   uint64
	writing  bool
	written  bool
	reported wire.Step
}

func (s *sent) answered() bool {
	return s.reported == wire.Done || s.reported == wire.Accepted && !s.frame.WantDone
}

type view struct {
	route            routeID
	count            int
	tensors          map[uint32]region // those not released
	ended            bool
	source, shipment uint64
}

// region is bytes that a client reads or may write.
type region struct {
	side         int
	offset, size int64
	serial       int
	name         byte
	writable     bool
}

func (r region) value() byte { return byte(r.serial*7) + r.name }

func (w *world) open(side int) *player {
	p := &player{world: w, side: side, node: w.nodes[side], sends: map[uint64]*sent{}, waits: map[uint64]string{}, views: map[uint64]*view{}}
	p.undone = map[uint64]bool{}
	p.session = p.node.Open("client "+strconv.Itoa(len(w.players)), &p.box, false)
	p.session.Brief = len(w.players)%3 != 0
	w.players = append(w.players, p)
	return p
}

// post sends a frame, which a worker that has dismissed the client discards.
func (p *player) post(f wire.Frame) {
	if p.state < dismissed {
		require.NoError(p.t, p.node.Handle(p.session, f))
	}
}

func (p *player) request(channel string) uint64 {
	p.lastID++
	p.waits[p.lastID] = channel
	return p.lastID
}

func (p *player) write(r region) {
	memory := p.bytes(r)
	for n := copy(memory, []byte{r.value()}); n < len(memory); {
		n += copy(memory[n:], memory[:n])
	}
}

func (p *player) leaseRegion(l wire.Lend) region {
	return region{side: p.side, offset: l.Offset, size: l.Size, writable: true}
}

func (p *player) regions() (all []region) {
	for _, s := range p.sends {
		if s.writing {
			all = append(all, s.tensors...)
		}
	}
	for _, l := range p.leases {
		all = append(all, p.leaseRegion(l))
	}
	for _, v := range p.views {
		for _, r := range v.tensors {
			all = append(all, r)
		}
	}
	return all
}

func (p *player) read() {
	for _, f := range p.box.Take() {
		switch f := f.(type) {
		case *wire.Reserved:
			if s := p.sends[f.ID]; !s.written {
				s.writing, s.keptAs = true, f.Delivery
				var specs []wire.Spec
				for _, pass := range s.frame.Passes {
					layout, err := wire.ParseLayout(pass.Table)
					require.NoError(p.t, err)
					specs = append(specs, layout.Tensors...)
				}
				for i, offset := range coretest.Offsets(f.Places, specs) {
					s.tensors[i].offset = offset
					p.write(s.tensors[i])
				}
			}
		case *wire.Progress:
			p.progress(f)
		case *wire.Lend:
			p.leases, p.lastLease = append(p.leases, *f), f.ID
			p.write(p.leaseRegion(*f))
		case *wire.Recall:
			p.leases = nil
			p.post(&wire.Return{Lease: p.lastLease})
		case *wire.Deliver:
			channel := p.answer(f.ID)
			for _, d := range f.Passes {
				if p.receive(channel, d); p.undone[f.ID] {
					p.end(d.ID, wire.Requeue, true)
				}
			}
		case *wire.Reply:
			p.answer(f.ID)
		}
	}
}

func (p *player) answer(id uint64) (channel string) {
	channel, ok := p.waits[id]
	require.True(p.t, ok, "request %d was answered twice", id)
	delete(p.waits, id)
	return channel
}

func (p *player) progress(f *wire.Progress) {
	s := p.sends[f.ID]
	require.True(p.t, s != nil && !s.answered() && f.Step > s.reported, "one answer too many: %+v", f)
	if s.reported = f.Step; f.Step == wire.Done {
		failures, unknown := map[int]wire.Code{}, map[int]bool{}
		for _, failure := range f.Failures {
			require.True(p.t, failure.Route < len(s.routes) && failures[failure.Route] == "", "%+v", f)
			require.True(p.t, !failure.Unknown || failure.Error.Code == wire.Lost, "%+v", f)
			failures[failure.Route], unknown[failure.Route] = failure.Error.Code, failure.Unknown
		}
		for i, r := range s.routes {
			switch code := failures[i]; {
			case r.address == "" || unknown[i]:
			case code == "" && f.Error.Code == "":
				require.Equal(p.t, 1, p.finished[r], "%+v is ok", r)
			default:
				require.Zero(p.t, p.finished[r], "%+v has failed: %+v", r, f)
			}
		}
	}
	if s.written && s.answered() {
		delete(p.sends, f.ID)
	}
}

func (p *player) receive(channel string, d wire.Delivery) {
	layout, err := wire.ParseLayout(d.Table)
	require.NoError(p.t, err)
	serial, err := strconv.Atoi(d.Metadata.Map()["serial"])
	require.NoError(p.t, err)
	v := &view{count: len(layout.Tensors), tensors: map[uint32]region{}, ended: channel == "", source: d.Source, shipment: d.Shipment}
	if channel != "" {
		v.route = routeID{serial, p.node.Name + "/" + channel}
		p.deliveries[v.route.address] = append(p.deliveries[v.route.address], incoming{d.ID, serial})
	}
	for i, offset := range coretest.Offsets(d.Places, layout.Tensors) {
		t := layout.Tensors[i]
		v.tensors[uint32(i)] = region{side: p.passes[serial].side, offset: offset, size: t.Size, serial: serial, name: t.Name[0]}
	}
	require.Nil(p.t, p.views[d.ID], "a delivery id was reused")
	p.views[d.ID] = v
}

func (p *player) recv(channel string, limit int) {
	p.post(&wire.Recv{ID: p.request(channel), Channel: channel, Max: limit})
}

func (p *player) end(id uint64, verdict wire.Verdict, release bool) {
	v := p.views[id]
	if !v.ended && verdict == wire.Finish && p.state == open {
		p.finished[v.route]++
	}
	if v.ended = true; release {
		delete(p.views, id)
	}
	p.post(&wire.End{Delivery: id, Verdict: verdict, Release: release})
}

// conclude stops writing a send's space, and says so with f.
func (p *player) conclude(id uint64, f wire.Frame) {
	s := p.sends[id]
	if s.written, s.writing, s.bare = true, false, false; s.answered() {
		delete(p.sends, id)
	}
	p.post(f)
}

// unplaced reports whether a send has yet to get its space. A later one that
// had space already could keep it out of the arena.
func (p *player) unplaced() bool {
	return slices.ContainsFunc(sorted(p.sends), func(id uint64) bool {
		s := p.sends[id]
		return !s.bare && !s.written && !s.writing
	})
}

// cooperate does what others may be waiting for, and returns how much is left.
func (p *player) cooperate() int {
	for _, id := range sorted(p.sends) {
		switch s := p.sends[id]; {
		case s.written:
		case s.bare || s.answered():
			p.conclude(id, &wire.Abort{ID: id})
		case s.writing:
			p.conclude(id, &wire.Commit{ID: id})
		}
	}
	for _, id := range sorted(p.views) {
		p.end(id, wire.Finish, true)
	}
	for _, id := range sorted(p.waits) {
		p.post(&wire.Cancel{ID: id})
	}
	return len(p.sends) + len(p.waits)
}

func (p *player) leave() {
	p.post(&wire.Leave{})
	p.state = max(p.state, leaving)
}

func (p *player) dismiss() {
	if p.state < dismissed {
		p.state = dismissed
		p.node.Dismiss(p.session, errors.New("dismissed"))
	}
}

func (p *player) eof() {
	if p.state != gone {
		p.state = gone
		p.read() // to record the order of its deliveries
		p.sends, p.waits, p.views, p.leases = nil, nil, nil, nil
		p.node.EOF(p.session)
		p.box.Take()
	}
}
