package worker

import (
	"cmp"
	"encoding/json"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// unreadLimit is how many bytes a client may leave unread before the worker
	// takes no more of its requests.
	unreadLimit = 4 << 20
	// burst is how many frames are handled under one lock, and answered by one write.
	burst = 256
)

// relay passes a client's frames to the core. That happens on the poller's
// goroutine, which also writes the frames that result. Whatever could wait
// happens on the connection's own, while the poller leaves the connection alone.
type relay struct {
	w       *Worker
	conn    *sock.Conn
	session *core.Session
	imports *importer
	emitter *events.Emitter

	frames []wire.Frame
	slow   wire.Frame
	err    error
}

// run returns the error that ends the connection, which may be io.EOF.
func (r *relay) run() error {
	for {
		if !r.conn.Buffered() || r.take() {
			if err := r.w.poller.Serve(r.conn, r.take); err != nil {
				return err
			}
		}
		if r.err == sock.ErrLarge {
			r.err = nil
			handle := func(f wire.Frame) {
				r.route(f)
				r.flush()
			}
			if err := r.w.room.Read(r.conn, handle); err != nil {
				return err
			}
		}
		if r.err != nil {
			return r.err
		}
		switch f := r.slow.(type) {
		case *wire.Inspect:
			r.reply(f.ID, abridge(r.w.Status()), nil)
		case *wire.ListKeys:
			r.conn.Post(r.w.core.ListKeys(f))
		case *wire.Deploy:
			r.conn.Post(&wire.Reply{ID: f.ID, Error: wire.AsError(r.w.deploy(f))})
		case *wire.Undeploy:
			r.conn.Post(&wire.Reply{ID: f.ID, Error: wire.AsError(r.w.pool.Call(state.Report{Undeploy: f.Graph}))})
		case *wire.Import:
			r.imports.reply(f.ID, r.imports.add(f))
		}
		r.slow = nil
		if written := r.conn.Backlog(unreadLimit); written != nil {
			<-written
		}
	}
}

// take handles the frames that have come, and reports whether the poller may go on.
func (r *relay) take() bool {
	for more := true; more; more = r.conn.Buffered() {
		frame, files, err := r.conn.TryRead()
		if f, ok := frame.(*wire.Fork); ok && r.flush() {
			r.err = r.w.fork(r.session, f, files)
			frame = nil
		}
		sock.CloseFiles(files)
		answered := r.route(frame)
		if err != nil || r.slow != nil || r.err != nil {
			if r.flush() {
				r.err = err
			}
			return false
		}
		if (answered || len(r.frames) == burst) && !r.endBurst() {
			return false
		}
	}
	return r.endBurst()
}

// route puts a frame where it belongs, and reports whether it has been answered already.
func (r *relay) route(frame wire.Frame) (answered bool) {
	switch f := frame.(type) {
	case nil:
	case *wire.Inspect, *wire.ListKeys, *wire.Import, *wire.Deploy:
		r.slow = f
	case *wire.Unimport, *wire.Pull, *wire.Begin, *wire.Emit, *wire.Conclude:
		if r.flush() {
			r.answer(f)
			return true
		}
	case *wire.Undeploy:
		if r.w.pool != nil { // the coordinator decides
			r.slow = f
		} else {
			r.frames = append(r.frames, f)
		}
	case *wire.JobQuery: // a burst of these could ask for gigabytes
		r.frames = append(r.frames, f)
		return r.flush()
	case *wire.Soon:
		r.w.poller.Expect()
		r.frames = append(r.frames, f)
	case *wire.Leave:
		r.emitter.Close()
		r.frames = append(r.frames, f)
	default:
		r.frames = append(r.frames, f)
	}
	return false
}

// answer handles a frame that is not for the core, and needs no wait.
func (r *relay) answer(frame wire.Frame) {
	switch f := frame.(type) {
	case *wire.Unimport:
		r.imports.remove(f)
	case *wire.Pull:
		r.imports.pull(f)
	default:
		if id, result, err := r.emitter.Handle(f); id != 0 {
			r.reply(id, result, err)
		}
	}
}

// reply answers a request with a value as JSON.
func (r *relay) reply(id uint64, value any, failure error) {
	body, err := json.Marshal(value)
	r.conn.Post(&wire.Reply{ID: id, Body: body, Error: wire.AsError(cmp.Or(failure, err))})
}

// endBurst flushes, and reports whether the client may be served further.
func (r *relay) endBurst() bool {
	return r.flush() && r.conn.Backlog(unreadLimit) == nil
}

func (r *relay) flush() bool {
	if len(r.frames) > 0 {
		r.err = r.w.core.Handle(r.session, r.frames...)
		clear(r.frames)
		r.frames = r.frames[:0]
	}
	return r.err == nil
}

// deploy carries out a client's Deploy. Without a pool, labels can only choose this worker.
func (w *Worker) deploy(f *wire.Deploy) error {
	g, err := spec.Compile("the graph file", f.Source)
	if err != nil {
		return wire.Errorf(wire.Invalid, "%v", err)
	} else if w.pool != nil {
		return w.pool.deploy(g, f.Replace)
	}
	workers, err := state.PlaceAlone(g, w.name, w.posts())
	if err != nil {
		return err
	}
	return w.graphs.Deploy(g, workers, f.Replace)
}
