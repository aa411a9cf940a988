package events

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxRoots        = 1024 // applications' operations that have a slot
	childrenPerRoot = 2    // on average: the children of all roots share their slots
	maxOpen         = 1 << 16
	childGrace      = 2 * time.Second
)

// Emitter takes the events of one application's connection.
type Emitter struct {
	hub *Hub

	// The hub's lock guards these.
	loose      Operation // what its events of no operation belong to
	operations map[uint64]*task
}

// task is an application's operation, from Begin to Conclude.
type task struct {
	Operation
	root     *task
	children map[*task]struct{}
	used     bool // it has had an event or a child
}

// Emitter returns an emitter for the named client. Close it at the client's EOF.
func (h *Hub) Emitter(client string) *Emitter {
	return &Emitter{hub: h, loose: Operation{pass: Pass{Client: client}}, operations: make(map[uint64]*task)}
}

// Handle takes a Begin, an Emit or a Conclude, and returns the id that asks for
// an answer, if any. The error is for a frame that can never be right.
func (e *Emitter) Handle(frame wire.Frame) (id uint64, result wire.Submission, err error) {
	e.hub.mu.Lock()
	defer e.hub.mu.Unlock()
	switch f := frame.(type) {
	case *wire.Begin:
		id = f.ID
		result, err = e.begin(f)
	case *wire.Emit:
		id = f.ID
		result, err = e.emit(f)
	case *wire.Conclude:
		id, result = f.ID, e.conclude(f)
	}
	if err != nil {
		e.hub.health.invalid++
		e.hub.note(nil, wire.KindEventsSchemaIncompatible, Because(err, "client", e.loose.pass.Client))
	}
	return id, result, err
}

func (e *Emitter) begin(f *wire.Begin) (wire.Submission, error) {
	h, root := e.hub, e.operations[f.Parent]
	switch {
	case f.Operation == 0 || e.operations[f.Operation] != nil:
		return wire.Submission{}, wire.Errorf(wire.Invalid, "operation %d is zero, or open already", f.Operation)
	case root != nil && root.root != nil:
		return wire.Submission{}, wire.Errorf(wire.Invalid, "operation %d is a child, and cannot have one", f.Parent)
	case h.closed:
		return wire.Submission{Result: wire.SubmitRejectedShutdown}, nil
	case f.Parent != 0 && (root == nil || root.ended):
		return wire.Submission{Result: wire.SubmitRejectedCancelled}, nil
	case len(e.operations) >= maxOpen:
		return wire.Submission{Result: wire.SubmitRejectedCapacity}, nil
	}
	t := &task{root: root}
	pool, result := &h.roots, wire.SubmitAccepted
	var parent *Operation
	if root != nil {
		pool, parent = &h.children, &root.Operation
		root.used = true
		if root.children == nil {
			root.children = make(map[*task]struct{})
		}
		root.children[t] = struct{}{}
	}
	t.pass = e.loose.pass
	t.unreserved = pool.used >= pool.limit
	if t.unreserved {
		h.health.unreserved++
		result = wire.SubmitUnreserved
	} else {
		t.pool = pool
		pool.used++
	}
	h.begin(&t.Operation, parent, wire.KindOperationAbandoned)
	e.operations[f.Operation] = t
	return wire.Submission{Result: result, Operation: t.id}, nil
}

func (e *Emitter) emit(f *wire.Emit) (wire.Submission, error) {
	kind, err := f.Check()
	if err != nil {
		return wire.Submission{}, err
	}
	op, t := &e.loose, e.operations[f.Operation]
	if t != nil {
		op = &t.Operation
		t.used = true
	} else if f.Operation != 0 {
		op = &Operation{ended: true}
	}
	detail := &Detail{
		Severity: f.Severity, Subjects: f.Subjects, Summary: f.Summary, Reason: f.Reason,
		Progress: wire.EventProgress{Done: f.Done, Total: f.Total},
	}
	result := e.hub.submit(op, occurrence{kind, time.Now().UnixNano(), detail})
	if t != nil && result == wire.SubmitAccepted && classOf[kind] == terminal {
		e.endChildrenSoon(t)
	}
	return wire.Submission{Result: result, Operation: op.id}, nil
}

func (e *Emitter) conclude(f *wire.Conclude) wire.Submission {
	t := e.operations[f.Operation]
	if t == nil {
		return wire.Submission{Result: wire.SubmitRejectedCancelled}
	}
	delete(e.operations, f.Operation)
	if t.root != nil {
		delete(t.root.children, t)
	}
	if f.Cancel && !t.used && !t.ended {
		t.ended = true
		e.hub.out.forget(&t.Operation)
	} else if !t.ended {
		e.abandon(t, "the operation was closed without a terminal event")
		e.endChildrenSoon(t)
	}
	return wire.Submission{Result: wire.SubmitAccepted, Operation: t.id}
}

func (e *Emitter) abandon(t *task, why string) {
	e.hub.synthesize(&t.Operation, &Detail{Summary: why, Reason: "terminal_not_delivered"})
}

func (e *Emitter) endChildrenSoon(root *task) {
	if len(root.children) > 0 {
		time.AfterFunc(childGrace, func() {
			e.hub.mu.Lock()
			defer e.hub.mu.Unlock()
			for child := range root.children {
				e.abandon(child, "its root ended, and it did not")
			}
		})
	}
}

// Close abandons the operations that have not ended.
func (e *Emitter) Close() {
	e.hub.mu.Lock()
	defer e.hub.mu.Unlock()
	for _, t := range e.operations {
		e.abandon(t, "its client went away")
	}
	clear(e.operations)
}
