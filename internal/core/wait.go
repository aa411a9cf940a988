package core

import "github.com/tensorferry/tensorferry/internal/wire"

// maxWaits bounds the calls that one endpoint may have waiting.
const maxWaits = 1 << 16

// Wait is a request that has no answer yet: for a pass in a channel, for a key,
// for a peer's answer, or for something of a feature's.
type Wait struct {
	From *Endpoint
	ID   uint64
	// OnCancel is called if the request is given up, and says what it was waiting for.
	OnCancel func() wire.Error
	// OnEnd is called however it ends.
	OnEnd func()
	// Answered says that a peer has answered, and the tensors are on their way.
	Answered bool

	claim   int64
	channel *Channel // of a Recv
}

// BeginWait records a wait that keeps some names, or else refuses the request and reports false.
func (e *Endpoint) BeginWait(w *Wait, id uint64, names ...string) bool {
	claim := int64(BaseClaim + 16*len(names))
	for _, name := range names {
		claim += int64(len(name))
	}
	err := e.Admit(claim)
	switch {
	case e.waits[id] != nil:
		err = wire.Errorf(wire.Invalid, "request id %d is in use", id)
	case len(e.waits) >= maxWaits:
		err = wire.Errorf(wire.TooLarge, "%s has %d calls waiting, which is the limit", e.Name, maxWaits)
	}
	if err != nil {
		e.Reply(id, err)
		return false
	}
	w.From, w.ID = e, id
	e.setClaim(&w.claim, claim)
	e.waits[id] = w
	return true
}

// End forgets the wait. The caller answers it.
func (w *Wait) End() {
	delete(w.From.waits, w.ID)
	w.From.setClaim(&w.claim, 0)
	w.OnEnd()
}

// Fail ends the wait, and answers it with an error.
func (w *Wait) Fail(why error) {
	w.End()
	w.From.Reply(w.ID, why)
}

func (w *Wait) cancel() {
	if w != nil {
		w.Fail(w.OnCancel())
	}
}

// forward is a client's request that another worker must answer.
type forward struct {
	Wait
	frame wire.Frame // what to ask the peer, until it has been asked
	key   string     // the address of the key that it is for, if it is for one
}

// Locate reports whether a request is for this worker, and for what name. Otherwise it
// refuses the request, or gives it a new id and forwards it. id points into the frame.
func (e *Endpoint) Locate(f wire.Frame, id *uint64, address string) (name string, here bool) {
	to, err := wire.ResolveAddress(address, e.c.Name)
	if err == nil {
		err = e.CheckOpen()
	}
	switch {
	case err != nil:
		e.Reply(*id, err)
	case to.Worker == e.c.Name:
		return to.Name, true
	case e.Peer != nil:
		e.Reply(*id, wire.Errorf(wire.Invalid, "worker %q does not forward requests of other workers", e.c.Name))
	default:
		e.forward(f, id, to.Worker)
	}
	return "", false
}

func (e *Endpoint) forward(frame wire.Frame, id *uint64, worker string) {
	fw := &forward{frame: frame}
	var names []string
	switch f := frame.(type) {
	case *wire.Fetch:
		fw.key, names = f.Address, f.Names
	case *wire.Drop:
		fw.key = f.Address
	case *wire.Exists:
		fw.key = f.Address
	}
	if !e.BeginWait(&fw.Wait, *id, names...) {
		return
	}
	p := e.c.Peers.Dial(worker)
	theirs := e.c.NextID()
	*id = theirs
	p.forwards[theirs] = fw
	fw.OnEnd = func() { delete(p.forwards, theirs) }
	fw.OnCancel = func() wire.Error {
		if fw.frame == nil {
			p.Tell(&wire.Cancel{ID: theirs})
		}
		return e.c.Keys.suggest(wire.Errorf(wire.Cancelled, "still waiting for worker %q", worker), fw.key)
	}
	if p.Up() {
		fw.ask(p)
	}
}

func (fw *forward) ask(p *Peer) {
	var err error
	switch frame := fw.frame.(type) {
	case *wire.Exists:
		err = p.Lacks("test for a key")
	case *wire.JobQuery:
		if frame.Run != "" { // it would list all its jobs
			err = p.Lacks("runs of jobs")
		}
	}
	if err != nil {
		fw.Fail(err)
		return
	}
	p.Tell(fw.frame)
	fw.frame = nil
}

// Forwarded returns the request that the peer knows by this id, or nil if it has ended.
func (p *Peer) Forwarded(id uint64) *Wait {
	if fw := p.forwards[id]; fw != nil {
		return &fw.Wait
	}
	return nil
}
