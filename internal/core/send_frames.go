package core

import (
	"bytes"
	"cmp"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// handleSend checks a Send frame, and starts its send or completes its reservation.
func (s *Session) handleSend(f *wire.Send) (err error) {
	send := s.sends[f.ID]
	if send != nil && (send.bare == nil || send.state != writing || f.Lease != 0) {
		return wire.Errorf(wire.Invalid, "send id %d is in use", f.ID)
	}
	var leased arena.Extent
	if f.Lease != 0 {
		leased, err = s.leases.use(f)
		if err != nil {
			return err
		}
	}
	if send == nil {
		send = s.newSend(f.ID)
	} else {
		send.endReservation(f.Keep)
	}
	send.noWait, send.wantDone, send.pulled = f.NoWait, f.WantDone, f.Pulled
	send.quiet = f.Quiet && f.WantDone

	err = send.read(f.Passes)
	if f.Lease != 0 {
		err = send.placeInLease(leased, err)
	} else if err == nil {
		err = send.checkSize()
	}
	if err != nil {
		s.noteRejected(len(f.Passes), wire.AsError(err))
		send.reject(err)
		return nil
	}
	send.start()
	return nil
}

func (s *send) start() {
	if holds := &s.c.Holds; s.kept {
		p := &s.passes[0]
		p.safety = holds.Copy(holds.Transit, Hold{p.Pass, s.session.deliveries[s.keptAs].ID})
	}
	s.bare = nil
	s.enterLanes()
	s.noteReceived()
	for _, l := range s.legs {
		l.failIfDeparting() // before any bytes are copied for it
	}
	s.pauseIfAsked()
	s.advance()
	s.c.MovePasses()
	if s.noWait && s.state < reserving {
		s.cancel(false)
	} else if s.state < writing {
		s.noteReached(wire.KindRequestQueued)
	}
}

// handleReserve starts a send that has space but no destination yet.
func (s *Session) handleReserve(f *wire.Reserve) error {
	if s.sends[f.ID] != nil {
		return wire.Errorf(wire.Invalid, "send id %d is in use", f.ID)
	}
	send := s.newSend(f.ID)
	layout, err := s.layouts.Parse(f.Table)
	if err != nil {
		send.reject(err)
		return nil
	}
	send.space.Add(layout)
	overhead := (&Pass{Layout: layout}).overhead()
	err = cmp.Or(s.admitCall(), s.c.Refusal.Err(), send.checkSize(), send.admit(overhead), s.Admit(BaseClaim+overhead))
	if err != nil {
		send.reject(err)
		return nil
	}
	s.setClaim(&send.claim, BaseClaim+overhead) // before the client can have views that it may keep
	send.bare, send.keptAs = layout, s.c.NextID()
	send.advance()
	return nil
}

func (s *Session) newSend(id uint64) *send {
	send := &send{c: s.c, session: s, id: id, since: s.c.Now}
	s.sends[id] = send
	s.blocked++
	return send
}

// endReservation takes a reservation that its client has filled. With keep, the client gets a hold on
// the tensors, so the views that it wrote through stay valid whatever becomes of the send.
func (s *send) endReservation(keep bool) {
	s.written = true
	s.setState(ordering)
	if keep {
		held := s.c.Holds.Stamp(s.session.holder, &Pass{Layout: s.bare}, s.space.Extents)
		s.session.addDelivery(s.keptAs, held, s.claim)
		s.kept = true
	}
	s.session.setClaim(&s.claim, 0)
}

// read checks the passes of a Send frame, and builds the send's routes.
func (s *send) read(passes []wire.Pass) error {
	if err := cmp.Or(s.session.admitCall(), s.failure.Err()); err != nil { // its reservation may be cancelled
		return err
	}
	if len(passes) == 0 {
		return wire.Errorf(wire.Invalid, "a batch has no pass")
	}
	if s.bare != nil && (len(passes) != 1 || !bytes.Equal(passes[0].Table.Specs, s.bare.Table.Specs)) {
		return wire.Errorf(wire.Invalid, "the tensors sent are not those that were reserved")
	}
	s.passes = make([]outgoing, len(passes))
	var tensors, description int
	var size, overhead int64
	for i := range passes {
		p := &s.passes[i]
		if err := s.readPass(p, &passes[i]); err != nil {
			return err
		}
		tensors += len(p.Layout.Tensors)
		description += p.Layout.DescriptionSize(p.Metadata)
		if err := wire.CheckBatch(tensors, len(s.routes), description); err != nil {
			return err
		}
		size += p.Layout.Bytes
		if size > wire.MaxBytes {
			return wire.Errorf(wire.TooLarge, "a batch is larger than %d bytes", int64(wire.MaxBytes))
		}
		overhead += p.overhead() + p.enclosed
		if s.bare == nil {
			s.space.Add(p.Layout)
		}
	}
	if s.c.Refusal.Code != "" && !s.exempt {
		return s.c.Refusal
	}
	return s.admit(overhead)
}

func (s *send) readPass(p *outgoing, f *wire.Pass) (err error) {
	p.Pass = new(Pass)
	p.Layout, err = s.session.layouts.Parse(f.Table)
	if err != nil {
		return err
	}
	p.Metadata, p.enclosed = bytes.Clone(f.Metadata), int64(len(f.Enclosed))
	p.Traceparent, err = wire.ParseTraceparent(f.Traceparent)
	if err != nil {
		return err
	}
	for _, to := range f.To {
		address, err := wire.ResolveAddress(to, s.c.Name)
		if err != nil {
			return err
		}
		target := Target{Lane: Lane{Address: address}, Destination: toChannel}
		if address.Worker != s.c.Name {
			target.Destination = toPeer
		}
		s.addRoute(p, target)
	}
	pass := Outgoing{From: s.session, Frame: f, Bytes: p.Layout.Bytes}
	if f.Key != "" || len(f.Enclosed) > 0 {
		target, err := s.findTarget(&pass)
		if err != nil {
			return err
		}
		s.addRoute(p, target)
		p.Traceparent = cmp.Or(p.Traceparent, f.Traceparent) // a feature may have given it one
	}
	if p.unshipped == 0 {
		return wire.Errorf(wire.Invalid, "a pass has neither an address nor a key")
	}
	p.ttl = f.TTL
	if s.c.Tracer != nil {
		s.startSpan(p, pass.Enclosed)
	}
	return nil
}

// findTarget asks the features where a pass with a key or an enclosed frame goes. It fills in pass.Enclosed.
func (s *send) findTarget(pass *Outgoing) (_ Target, err error) {
	f := pass.Frame
	switch {
	case len(f.Enclosed) == 0:
		err = wire.CheckName("key", f.Key)
	case len(s.passes) > 1 || len(f.To) > 0 || f.Key != "":
		err = wire.Errorf(wire.Invalid, "a pass for a graph or a job goes alone, and nowhere else")
	default:
		pass.Enclosed, _, err = new(wire.Codec).Decode(bytes.Clone(f.Enclosed))
	}
	if err != nil {
		return Target{}, err
	}
	for _, feature := range s.c.features {
		if target, err := feature.Route(*pass); target.Destination != nil || err != nil {
			return target, err
		}
	}
	if pass.Enclosed != nil {
		return Target{}, wire.Errorf(wire.Invalid, "a pass cannot enclose a %s frame", wire.Name(pass.Enclosed))
	}
	return s.c.Keys.Target(f.Key), nil
}

func (s *send) addRoute(p *outgoing, to Target) {
	s.routes = append(s.routes, Route{pass: p, to: to})
	s.exempt = to.Exempt
	p.unshipped++
}

// checkSize refuses what could never fit. The arena would too, but only after
// the send had waited for its turn and at its gates.
func (s *send) checkSize() error {
	m := &s.c.Memory
	span := s.space.Span
	if m.CanHold(span) {
		return nil
	}
	return wire.Errorf(wire.TooLarge,
		"the send needs %s (%d bytes), and the arena of worker %q holds at most %s (%d bytes); "+
			"raise --arena or set --spill", units.Size(span), span, s.c.Name, units.Size(m.Limit), m.Limit)
}

// placeInLease gives a send the range that it has filled. If the send has
// failed with err, or does not match the range, it frees the range instead.
func (s *send) placeInLease(filled arena.Extent, err error) error {
	if span := s.space.Span; err == nil && span != filled.Size {
		err = wire.Errorf(wire.Invalid, "the tensors take %d bytes, but %d of the lease were used", span, filled.Size)
	}
	if err != nil {
		s.c.Memory.Free(filled)
		return err
	}
	s.space.placeTogether(filled)
	s.placed, s.written = true, true
	return nil
}

// reject fails a send that has entered no lane, and that nobody is writing.
func (s *send) reject(err error) {
	s.routes, s.bare = nil, nil
	s.failure = wire.AsError(err)
	s.failSpans()
	s.advance()
}
