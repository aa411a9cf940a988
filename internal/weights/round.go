package weights

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// localTimeout is how long a remote holder is passed over for a worker that may be on this host.
	localTimeout  = 2 * time.Second
	answerTimeout = 10 * time.Second
	maxDetours    = 8
)

// A round asks every worker whether it has the weights, and then one of them for
// the weights. No coordinator takes part.
//
// Workers of one host that look at the same time must pull once. So one that is pulling is
// waited for, and of those that are seeking, the one whose name sorts first. A worker
// that waits for another turns away those who wait for it, so waits form no cycle.
type round struct {
	id         uint64    // of its frames
	lastNews   time.Time // when it began, or its source last spoke
	listed     bool      // its questions have been put, or wait for their links
	unanswered map[*core.Peer]bool
	unreached  map[string]string
	stocks     map[*core.Peer]wire.Stock

	source      *core.Peer // once it has been chosen
	state       string
	done, total int64 // as a source on this host reports them
	pull        *pull // from one on another host
}

func (r *round) progress() (done, total int64) {
	if p := r.pull; p != nil {
		return p.size - p.layout.Bytes + p.progress.Filled(), p.size
	}
	return r.done, r.total
}

func (d *download) beginRound() {
	d.endRound()
	id := d.c.NextID()
	d.round = round{
		id: id, lastNews: d.c.Now, unanswered: make(map[*core.Peer]bool),
		unreached: make(map[string]string), stocks: make(map[*core.Peer]wire.Stock),
	}
	var workers []string
	d.c.Go(func(context.Context) { workers = d.f.neighbours() }, func() {
		if d.id == id {
			d.askAll(workers)
		}
	})
}

func (d *download) endRound() {
	if d.pull != nil {
		d.pull.cancel()
	} else if d.source != nil {
		d.source.Tell(&wire.Cancel{ID: d.id})
	}
	d.round = round{}
}

func (d *download) askAll(workers []string) {
	for p := range d.c.Peers.Linked() { // a link can outlive the pool's news of it
		workers = append(workers, p.Worker)
	}
	for _, worker := range workers {
		if d.skipped[worker] == "" {
			d.unanswered[d.c.Peers.Dial(worker)] = true
		}
	}
	for p := range d.unanswered {
		if p.Up() {
			p.Tell(&wire.SeekWeights{ID: d.id, Hash: d.hash})
		}
	}
	d.listed = true
	d.chooseSource()
}

func (f *Feature) PeerUp(p *core.Peer) {
	for _, d := range f.downloads {
		if d.unanswered[p] {
			p.Tell(&wire.SeekWeights{ID: d.id, Hash: d.hash})
		}
	}
}

func (f *Feature) PeerDown(p *core.Peer, why wire.Error) {
	f.failPins(why, func(w *file) bool { return w.held.Pass.Source == p })
	for _, d := range f.downloads {
		switch {
		case d.source == p && d.state != verifying:
			d.sourceBroke(why)
		case d.source == nil && d.latest != nil && d.latest.source == p && d.skipped[p.Worker] == "":
			d.beginRound() // this round put its question to the very link that had broken
		default:
			if d.unanswered[p] {
				d.unreached[p.Worker] = why.Message
			}
			delete(d.unanswered, p)
			delete(d.stocks, p)
			d.chooseSource()
		}
	}
}

func (f *Feature) handlePeer(p *core.Peer, frame wire.Frame) (bool, error) {
	switch frame := frame.(type) {
	case *wire.SeekWeights:
		if err := wire.CheckHash(frame.Hash); err != nil {
			return true, err
		}
		p.Tell(&wire.HaveWeights{ID: frame.ID, Hash: frame.Hash, Stock: f.stockFor(p, frame.Hash)})
		if d := f.downloads[frame.Hash]; d != nil && d.source == nil {
			d.stocks[p] = wire.StockSeeking // whatever it answered before it began
		}
	case *wire.HaveWeights:
		if d := f.inRound(frame.Hash, frame.ID); d != nil && d.source == nil {
			delete(d.unanswered, p)
			d.stocks[p] = frame.Stock
			d.chooseSource()
		}
	case *wire.WeightsProgress:
		if d := f.inRound(frame.Hash, frame.ID); d != nil && d.source == p && p.Remote == nil {
			d.lastNews = f.c.Now
			d.done, d.total = min(frame.Done, frame.Total), frame.Total
		}
	case *wire.GrantWeights:
		return true, f.inRound(frame.Hash, frame.ID).handleGrant(p, frame)
	case *wire.DoubtWeights:
		if w := f.files[frame.Hash]; w != nil && !w.rechecking {
			f.recheck(w)
		}
	default:
		return false, nil
	}
	return true, nil
}

// inRound returns the download that a frame is for, unless the frame is late.
func (f *Feature) inRound(hash string, id uint64) *download {
	if d := f.downloads[hash]; d != nil && d.id == id {
		return d
	}
	return nil
}

func (d *download) handleGrant(p *core.Peer, f *wire.GrantWeights) error {
	switch {
	case d == nil || d.source != p || d.pull != nil:
		if f.Error.Code == "" {
			p.Tell(&wire.Release{Delivery: f.Pass.ID})
		}
	case f.Error.Code != "" && d.stocks[p] != wire.StockHeld:
		d.detours++
		d.beginRound()
	case f.Error.Code != "":
		d.skipSource(f.Error, false)
	case p.Remote != nil:
		return d.beginPull(f)
	default:
		return d.borrow(f)
	}
	return nil
}

// borrow takes the very bytes that a peer on this host has verified.
func (d *download) borrow(f *wire.GrantWeights) error {
	if err := wire.CheckWeightsHeader(f.Header); err != nil {
		return err
	}
	held, err := d.source.Borrow(&f.Pass)
	if err != nil {
		return err
	}
	d.f.borrows++
	borrowed := &file{hash: d.hash, header: f.Header, held: held}
	d.complete(borrowed, fmt.Sprintf("borrowed from worker %q", d.source.Worker))
	d.c.Holds.Release(held)
	return nil
}

// stockFor is what a peer may expect of this worker.
func (f *Feature) stockFor(p *core.Peer, hash string) wire.Stock {
	switch d := f.downloads[hash]; {
	case f.files[hash] != nil:
		return wire.StockHeld
	case d == nil || p.Remote != nil || d.source != nil && d.source.Remote == nil:
		return wire.StockNone
	case d.source == nil:
		return wire.StockSeeking
	}
	return wire.StockPulling
}

// rank orders peers as sources; zero is none.
type rank int

const (
	holdsRemotely rank = iota + 1
	seeksLocally
	pullsLocally
	holdsLocally
)

func (d *download) rankOf(p *core.Peer) rank {
	switch stock := d.stocks[p]; {
	case d.skipped[p.Worker] != "":
	case stock == wire.StockHeld && p.Remote != nil:
		return holdsRemotely
	case stock == wire.StockHeld:
		return holdsLocally
	case p.Remote != nil || d.detours >= maxDetours:
	case stock == wire.StockPulling:
		return pullsLocally
	case stock == wire.StockSeeking && p.Worker < d.c.Name:
		return seeksLocally
	}
	return 0
}

// chooseSource asks the best peer for the weights, unless a better one may yet answer.
func (d *download) chooseSource() {
	if !d.listed || d.source != nil {
		return
	}
	var source *core.Peer
	var best rank
	for p := range d.stocks {
		if r := d.rankOf(p); r > best || r == best && r == seeksLocally && p.Worker < source.Worker {
			source, best = p, r
		}
	}
	localMayAnswer := false
	for p := range d.unanswered {
		localMayAnswer = localMayAnswer || p.Remote == nil
	}
	switch waited := d.c.Now.Sub(d.lastNews); {
	case source == nil && (len(d.unanswered) == 0 || waited > answerTimeout):
		d.fail(d.nobodyHas())
	case source == nil, best < pullsLocally && localMayAnswer && waited < localTimeout:
	default:
		d.ask(source)
	}
}

func (d *download) ask(source *core.Peer) {
	d.source, d.state, d.lastNews = source, "asking", d.c.Now
	source.Tell(&wire.Weights{ID: d.id, Hash: d.hash})
	for w := range d.waiters.All() {
		if w.From.Peer != nil && source.Remote == nil {
			w.End()
			deny(w.From, w.ID, d.hash, wire.Errorf(wire.NotFound, "it waits for another worker itself"))
		}
	}
}

func (d *download) nobodyHas() wire.Error {
	if troubles := d.troubles(); len(troubles) > 0 {
		return wire.Errorf(wire.NotFound, "no worker could give weights %s: %s", d.hash, strings.Join(troubles, "; "))
	}
	return wire.Errorf(wire.NotFound, "no worker has weights %s", d.hash)
}

// skipSource goes on without the source of the current round.
func (d *download) skipSource(why error, corrupt bool) {
	d.skipped[d.source.Worker] = "it was skipped: " + core.Clip(why.Error())
	d.f.noteFault(d.hash, d.source.Worker, why, corrupt)
	if corrupt {
		d.source.Tell(&wire.DoubtWeights{Hash: d.hash})
	}
	d.beginRound()
}
