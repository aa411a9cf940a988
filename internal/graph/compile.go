package graph

import (
	"context"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxDeferred bounds a peer's frames that wait for a graph to be compiled.
const maxDeferred = 1 << 20

// compiler compiles the graphs that peers send, one at a time and without the lock. Meanwhile
// such a peer's later frames about graphs wait, in order. Its other frames do not.
type compiler struct {
	f        *Feature
	deferred map[*core.Peer][]wire.Frame // the first is a Deploy
	queue    []*core.Peer                // that have some; the first one's graph is being compiled
	faults   map[*core.Peer]error        // in a frame that had waited
}

func compile(f *wire.Deploy) (*spec.Graph, error) {
	g, err := spec.Compile("the graph file", f.Source)
	if err == nil {
		err = g.Place(f.Placement)
	}
	return g, err
}

// hold keeps a peer's frame if it must wait. An error means that the peer broke the protocol.
func (cp *compiler) hold(p *core.Peer, frame wire.Frame) (kept bool, _ error) {
	switch frame.(type) {
	case *wire.Deploy, *wire.Undeploy, *wire.Mail:
	default:
		return false, nil
	}
	waiting := cp.deferred[p]
	switch {
	case cp.faults[p] != nil:
		return true, cp.faults[p]
	case len(waiting) >= maxDeferred:
		return true, wire.Errorf(wire.TooLarge, "%d frames wait for a graph to be compiled", len(waiting))
	case waiting == nil && !cp.isNew(frame):
		return false, nil
	}
	cp.deferred[p] = append(waiting, frame)
	if waiting == nil {
		cp.queue = append(cp.queue, p)
		if len(cp.queue) == 1 {
			cp.compileFirst()
		}
	}
	return true, nil
}

func (cp *compiler) isNew(frame wire.Frame) bool {
	deploy, ok := frame.(*wire.Deploy)
	return ok && cp.f.instances[deploy.Instance] == nil
}

func (cp *compiler) compileFirst() {
	p := cp.queue[0]
	deploy := cp.deferred[p][0].(*wire.Deploy)
	isNew := cp.isNew(deploy) // or else another peer has brought it
	var g *spec.Graph
	var err error
	cp.f.c.Go(func(context.Context) {
		if isNew {
			g, err = compile(deploy)
		}
	}, func() {
		if isNew && cp.isNew(deploy) {
			cp.f.deployForPeer(p, deploy, g, err)
		}
		cp.replay(p)
		cp.queue = cp.queue[1:]
		if len(cp.queue) > 0 {
			cp.compileFirst()
		}
	})
}

// replay handles the frames that have waited. Those from the next new graph on wait again.
func (cp *compiler) replay(p *core.Peer) {
	frames := cp.deferred[p][1:]
	delete(cp.deferred, p)
	for i, frame := range frames {
		if cp.isNew(frame) {
			cp.deferred[p] = frames[i:]
			cp.queue = append(cp.queue, p)
			return
		}
		if _, isMail := frame.(*wire.Mail); isMail && !p.Up() {
			continue
		}
		if err := p.Handle(frame, nil); err != nil {
			cp.f.c.Log.Warn("a peer broke the protocol", "peer", p.Worker, "cause", err)
			cp.faults[p] = err
			return
		}
	}
}
