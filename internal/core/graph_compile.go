package core

import (
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxDeferred bounds a peer's frames that wait for a graph to be compiled.
const maxDeferred = 1 << 20

// compiler compiles the graphs that peers send, one at a time, on a goroutine that has
// neither the lock nor the poller. Meanwhile such a peer's later frames about graphs
// wait, in order. Its other frames do not.
type compiler struct {
	deferred map[*Peer][]wire.Frame // the first is a Deploy
	turns    []*Peer                // that have some; the goroutine runs while there is one
	faults   map[*Peer]error        // in a frame that had waited
}

func compile(f *wire.Deploy) (*spec.Graph, error) {
	g, err := spec.Compile("the graph file", f.Source)
	if err == nil {
		err = g.Place(f.Placement)
	}
	return g, err
}

// deferForCompiler takes a peer's frame if it must wait. An error means that the peer broke the protocol.
func (c *Core) deferForCompiler(p *Peer, frame wire.Frame) (taken bool, _ error) {
	switch frame.(type) {
	case *wire.Deploy, *wire.Undeploy, *wire.Mail:
	default:
		return false, nil
	}
	waiting := c.compiler.deferred[p]
	switch {
	case c.compiler.faults[p] != nil:
		return true, c.compiler.faults[p]
	case len(waiting) >= maxDeferred:
		return true, wire.Errorf(wire.TooLarge, "%d frames wait for a graph to be compiled", len(waiting))
	case waiting == nil && !c.needsCompiling(frame):
		return false, nil
	case waiting == nil:
		c.compiler.turns = append(c.compiler.turns, p)
		if len(c.compiler.turns) == 1 {
			c.reservers.Go(c.compileForPeers)
		}
	}
	c.compiler.deferred[p] = append(waiting, frame)
	return true, nil
}

func (c *Core) needsCompiling(frame wire.Frame) bool {
	f, ok := frame.(*wire.Deploy)
	return ok && c.instances[f.Instance] == nil && !c.closed
}

func (c *Core) compileForPeers() {
	c.lock()
	defer c.unlock()
	for len(c.compiler.turns) > 0 && !c.closed {
		p := c.compiler.turns[0]
		f := c.compiler.deferred[p][0].(*wire.Deploy)
		if c.needsCompiling(f) { // or else another peer has brought it
			c.unlock()
			g, err := compile(f)
			c.lock()
			if c.needsCompiling(f) {
				c.deployForPeer(p, f, g, err)
			}
		}
		if !c.closed {
			c.endTurn(p)
		}
	}
}

// endTurn handles a peer's frames up to the next that needs compiling.
func (c *Core) endTurn(p *Peer) {
	frames := c.compiler.deferred[p][1:]
	delete(c.compiler.deferred, p)
	for ; len(frames) > 0 && !c.needsCompiling(frames[0]); frames = frames[1:] {
		_, isMail := frames[0].(*wire.Mail)
		if isMail && !p.up {
			continue
		}
		err := c.handlePeer(p, PeerFrame{Frame: frames[0]})
		c.catchUp()
		if err != nil {
			c.config.Log.Warn("a peer broke the protocol", "peer", p.worker, "cause", err)
			c.compiler.faults[p], frames = err, nil
			break
		}
	}
	c.compiler.turns = c.compiler.turns[1:]
	if len(frames) > 0 {
		c.compiler.deferred[p] = frames
		c.compiler.turns = append(c.compiler.turns, p)
	}
}
