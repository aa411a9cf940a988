package core

import (
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// party is what clients and peers have in common: they are sent frames, hold
// deliveries and wait for answers.
type party struct {
	name     string
	out      Outbox
	dirty    bool
	silent   bool // it is gone or dropped, and is sent nothing more
	leaving  bool // it may only finish what it has begun
	isPeer   bool
	embedded bool // it shares this process's mappings
	far      bool // it is a peer on another host, and can map nothing

	holder     bookkeeping.Holder
	deliveries map[uint64]*delivery
	requests   map[uint64]*request
	segments   map[segmentKey]access // those it has been sent
	sources    map[*Peer]struct{}    // likewise
	layouts    wire.LayoutCache
	claimed    int64 // the weight of its requests, and of the deliveries that answered some
	reloads    int   // that it has asked for, and that have not ended
}

func (c *Core) join(p *party, name string, out Outbox) {
	*p = party{
		name:       name,
		out:        out,
		holder:     c.store.NewHolder(name),
		deliveries: make(map[uint64]*delivery),
		requests:   make(map[uint64]*request),
		segments:   make(map[segmentKey]access),
		sources:    make(map[*Peer]struct{}),
	}
}

func (c *Core) tell(p *party, f wire.Frame) { c.tellWithFile(p, f, nil) }

func (c *Core) tellWithFile(p *party, f wire.Frame, file *os.File) {
	if p.silent {
		return
	}
	p.out.Queue(f, file)
	if !p.dirty {
		p.dirty = true
		c.dirty = append(c.dirty, p)
	}
}

func (c *Core) refuse(p *party, id uint64, err error) {
	c.tell(p, &wire.Reply{ID: id, Error: wire.AsError(err)})
}

// maxRequests bounds the calls that one party may have waiting.
const maxRequests = 1 << 16

// request is a call that waits: for a pass in a channel, for a key to be
// published, for weights, or for a peer's answer.
type request struct {
	party *party
	id    uint64
	claim int64
	node  fifo.Node[*request]

	queue *queue
	max   int

	key     *key
	names   []string
	address string // of the key that it is for, here or on a peer

	download *download
	runner   string

	peer    *Peer
	peerID  uint64
	forward wire.Frame // what to ask the peer, until it has been asked
	arrival *arrival   // its answer, while that lands
}

// newRequest records a wait that keeps some names, or refuses it and returns nil.
func (c *Core) newRequest(p *party, id uint64, names ...string) *request {
	claim := claimOfCall(names)
	switch err := c.admitClaim(p, claim); {
	case p.requests[id] != nil:
		c.refuse(p, id, wire.Errorf(wire.Invalid, "request id %d is in use", id))
	case len(p.requests) >= maxRequests:
		c.refuse(p, id, wire.Errorf(wire.TooLarge, "%s has %d calls waiting, which is the limit", p.name, maxRequests))
	case err != nil:
		c.refuse(p, id, err)
	default:
		r := &request{party: p, id: id}
		c.setClaim(p, &r.claim, claim)
		p.requests[id] = r
		return r
	}
	return nil
}

// endRequest forgets a wait. The caller answers it.
func (c *Core) endRequest(r *request) {
	delete(r.party.requests, r.id)
	c.setClaim(r.party, &r.claim, 0)
	r.node.Remove()
	switch {
	case r.queue != nil:
		c.agenda.queues.add(r.queue)
	case r.key != nil:
		c.forgetUnusedKey(r.key)
	case r.download != nil:
		c.abandonIfUnwanted(r.download)
	case r.peer != nil:
		if delete(r.peer.asked, r.peerID); r.arrival != nil {
			c.revoke(r.arrival, wire.Error{})
		}
	}
}

func (c *Core) cancelRequest(r *request) {
	var why wire.Error
	if r.download != nil {
		why = c.explainDownload(r.download) // before it is abandoned
	}
	switch c.endRequest(r); {
	case r.download != nil:
	case r.queue != nil:
		why = wire.Errorf(wire.Cancelled, "no pass came to channel %s/%s", c.config.Name, r.queue.name)
		why.Message += c.suggestChannel(r.queue.name)
	case r.key != nil:
		why = wire.Errorf(wire.Cancelled, "key %s/%s was not published", c.config.Name, r.key.name)
	default:
		why = wire.Errorf(wire.Cancelled, "still waiting for worker %q", r.peer.worker)
		if r.forward == nil {
			c.tell(&r.peer.party, &wire.Cancel{ID: r.peerID})
		}
	}
	c.refuse(r.party, r.id, c.suggestKey(why, r.address))
}

// handleShared handles the frames that clients and peers may both send, and
// returns an error for any other that this build knows.
func (c *Core) handleShared(p *party, f wire.Frame) error {
	switch f := f.(type) {
	case *wire.Release:
		if d := p.deliveries[f.Delivery]; d != nil {
			c.releaseDelivery(d, f.Positions)
		}
	case *wire.Cancel:
		if r := p.requests[f.ID]; r != nil {
			c.cancelRequest(r)
		}
	case *wire.Fetch:
		if name, here := c.locate(p, f, &f.ID, f.Address); here {
			c.fetch(p, f, name)
		}
	case *wire.Drop:
		if name, here := c.locate(p, f, &f.ID, f.Address); here {
			c.drop(p, f.ID, name)
		}
	case *wire.Purge:
		if name, here := c.locate(p, f, &f.ID, f.Address); here {
			c.tell(p, &wire.Reply{ID: f.ID, Count: c.purge(name)})
		}
	case *wire.Reload:
		if _, here := c.locate(p, f, &f.ID, f.Worker+"/reload"); here {
			c.reloadFor(p, f)
		}
	case *wire.Weights:
		c.wantWeights(p, f)
	case *wire.SeekWeights, *wire.HaveWeights, *wire.GrantWeights, *wire.WeightsProgress, *wire.DoubtWeights:
		return c.handleWeights(p, f)
	case *wire.Unknown:
		c.config.Log.Debug("skipping a frame of an unknown kind", "from", p.name, "kind", f.Kind)
		c.config.Events.Note(wire.KindEventsUnknownNativeEvent, events.Say(fmt.Sprint("skipped a frame of kind ", f.Kind), "from", p.name))
	default:
		return wire.Errorf(wire.Invalid, "%s may not send a %s frame", p.name, wire.Name(f))
	}
	return nil
}
