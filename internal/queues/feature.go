// Package queues gives channels the rules of Python's multiprocessing.Queue: a largest number of
// items, a count of unfinished tasks, and a life that ends with the last process that has the queue.
//
// A queue is a channel with a reserved name. Items enter and leave it as ordinary passes.
package queues

import (
	"cmp"
	"fmt"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Prefix starts the name of every queue's channel.
const Prefix = "tensorferry.Queue:"

// Feature has a worker's queues.
type Feature struct {
	core.Base
	c       *core.Core
	byName  map[string]*queue
	opened  map[*core.Session]*queue
	exiting map[*core.Session]bool
}

// New makes the feature.
func New(c *core.Core) *Feature {
	f := &Feature{
		c: c, byName: make(map[string]*queue),
		opened: make(map[*core.Session]*queue), exiting: make(map[*core.Session]bool),
	}
	c.Do(func() { c.Channels.Reserve(Prefix, f) })
	return f
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	if from.Session == nil {
		return false, nil
	}
	switch request := frame.(type) {
	case *wire.OpenQueue:
		f.open(from.Session, request)
	case *wire.QueueCall:
		f.call(from.Session, request)
	default:
		return false, nil
	}
	return true, nil
}

func (f *Feature) open(s *core.Session, request *wire.OpenQueue) {
	err := cmp.Or(s.CheckOpen(), f.c.Refusal.Err())
	if f.opened[s] != nil {
		err = wire.Errorf(wire.Invalid, "a connection may open only one queue")
	}
	if err != nil {
		s.Reply(request.ID, err)
		return
	}
	// With the generation, no later life of the worker has a queue of this name.
	name := fmt.Sprintf("%s%x-%d", Prefix, f.c.Generation, f.c.NextID())
	q := newQueue(name, request)
	f.byName[name] = q
	f.opened[s] = q
	s.Tell(&wire.Reply{ID: request.ID, Body: []byte(name)})
}

func (f *Feature) call(s *core.Session, request *wire.QueueCall) {
	q, err := f.find(request.Queue)
	err = cmp.Or(err, s.CheckOpen())
	switch {
	case request.Verb == wire.QueueExit:
		f.exiting[s] = true
		err = nil
	case err != nil:
	case request.Verb == wire.QueueSize:
		s.Tell(&wire.Reply{ID: request.ID, Count: q.items})
		return
	case request.Verb == wire.QueueReserve:
		q.reserve(s, request.ID, request.Slot)
		return
	case request.Verb == wire.QueueGiveBack:
		q.giveBack(request.Slot)
	case request.Verb == wire.QueueTaskDone:
		err = q.taskDone(s)
	case request.Verb == wire.QueueJoin:
		q.join(s, request.ID)
		return
	default:
		err = wire.Errorf(wire.Invalid, "a queue has no verb %d", request.Verb)
	}
	if request.ID != 0 {
		s.Reply(request.ID, err)
	}
}

func (f *Feature) find(name string) (*queue, error) {
	if q := f.byName[name]; q != nil {
		return q, nil
	}
	return nil, wire.Errorf(wire.Lost, "the queue has gone with an earlier life of worker %q", f.c.Name)
}

func (f *Feature) AdmitConsumer(name string) error {
	_, err := f.find(name)
	return err
}

func (f *Feature) AdmitPass(
	name string, from *core.Peer, pass *core.Pass, owner core.EntryOwner,
) (core.EntryOwner, error) {
	if from != nil && from.Remote != nil { // its consumers unpickle whatever comes
		return nil, wire.Errorf(wire.Invalid, "a queue takes passes only from its own host")
	}
	q, err := f.find(name)
	if err != nil {
		return nil, err
	}
	return q.add(pass.Metadata.Map()["slot"], owner)
}

func (f *Feature) ClientLeft(s *core.Session) {
	if q := f.opened[s]; q != nil {
		delete(f.opened, s)
		delete(f.byName, q.name)
		q.close()
		f.c.Channels.Close(q.name, errClosed)
	}
	died := s.Died() && !f.exiting[s]
	delete(f.exiting, s)
	for _, q := range f.byName {
		if tasks := q.forget(s, died); tasks > 0 {
			f.c.Log.Warn("a consumer died with tasks of a queue, which now count as done",
				"queue", q.name, "consumer", s.Name, "tasks", tasks)
		}
	}
}
