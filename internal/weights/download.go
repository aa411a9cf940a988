package weights

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// download gets weights for all who wait for them, and lasts as long as anyone
// does. It goes in rounds, each of which tries one peer.
type download struct {
	round
	f         *Feature
	c         *core.Core
	hash      string
	waiters   fifo.List[*waiter] // clients, and peers on this host
	pins      map[*Pin]bool
	operation events.Operation
	timer     *time.Timer
	skipped   map[string]string // holders that have failed it, and how
	detours   int               // rounds spent waiting for a peer that then got nothing

	// What it keeps from one pull to the next.
	latest  *pull // which must end before the next begins
	remains *pull // one that broke; its space, with the bytes that came, is the download's
	charged int64 // to the budget
	breaks  int
}

type waiter struct {
	core.Wait
	node   fifo.Node[*waiter]
	runner string
}

func (f *Feature) await(from *core.Endpoint, frame *wire.Weights) {
	w := &waiter{runner: core.Clip(frame.Runner)}
	if !from.BeginWait(&w.Wait, frame.ID) {
		return
	}
	d := f.downloadOf(frame.Hash)
	d.waiters.Push(&w.node, w)
	w.OnCancel = d.explain
	w.OnEnd = func() {
		w.node.Remove()
		d.endIfUnwanted()
	}
}

// downloadOf returns the download of some weights, which it begins if there is none.
func (f *Feature) downloadOf(hash string) *download {
	d := f.downloads[hash]
	if d == nil {
		d = &download{f: f, c: f.c, hash: hash, skipped: make(map[string]string), pins: make(map[*Pin]bool)}
		f.downloads[d.hash] = d
		f.c.Events.RequestWeights(&d.operation, f.c.Now, events.Say("", "hash", d.hash))
		d.beginRound()
		d.timer = f.c.After(tick, d.tick)
	}
	return d
}

func (d *download) endIfUnwanted() {
	if d.waiters.Len()+len(d.pins) == 0 && d.active() {
		d.end(wire.KindWeightsCancelled, events.Say("nobody waits for them any more", "hash", d.hash))
	}
}

func (d *download) active() bool { return d.f.downloads[d.hash] == d }

// tick reports progress, and ends the waits that have lasted too long.
func (d *download) tick() {
	if !d.active() {
		return
	}
	d.timer.Reset(tick)
	done, total := d.progress()
	if total > 0 {
		detail := events.Say("", "hash", d.hash, "holder", d.source.Worker)
		detail.Progress = wire.EventProgress{Done: uint64(done), Total: uint64(total)}
		d.c.Events.Submit(&d.operation, wire.KindWeightsProgress, d.c.Now, detail)
	}
	for w := range d.waiters.All() {
		if w.From.Peer != nil {
			w.From.Tell(&wire.WeightsProgress{ID: w.ID, Hash: d.hash, Done: done, Total: total})
		}
	}
	if d.source == nil {
		d.chooseSource()
	} else if d.pull == nil && d.c.Now.Sub(d.lastNews) > answerTimeout {
		d.skipSource(wire.Errorf(wire.Lost, "it has not answered for %v", answerTimeout), false)
	}
}

// end forgets a download. The caller answers those who wait.
func (d *download) end(kind wire.EventKind, detail *events.Detail) {
	delete(d.f.downloads, d.hash)
	core.Stop(d.timer)
	d.endRound()
	d.dropRemains()
	d.refund()
	d.c.Events.Submit(&d.operation, kind, d.c.Now, detail)
}

func (d *download) complete(got *file, how string) {
	d.end(wire.KindWeightsCompleted, events.Say(units.Size(got.size())+" "+how, "hash", d.hash))
	for w := range d.waiters.All() {
		w.End()
		d.f.grant(w.From, w.ID, got)
	}
	for p := range d.pins {
		p.take(got)
		p.advance()
	}
}

func (d *download) fail(why wire.Error) {
	d.end(wire.KindWeightsFailed, events.Because(why, "hash", d.hash))
	for w := range d.waiters.All() {
		w.End()
		deny(w.From, w.ID, d.hash, why)
	}
	for p := range d.pins {
		p.downloadFailed(why)
	}
}

// explain says what a download is waiting for.
func (d *download) explain() wire.Error {
	var state string
	switch done, total := d.progress(); {
	case d.source == nil:
		state = strings.Join(append([]string{"no holder has been found"}, d.troubles()...), "; ")
	case total == 0:
		state = fmt.Sprintf("worker %q has been asked for them", d.source.Worker)
	case d.pull != nil && d.pull.lacksRoom:
		state = d.c.Memory.NoRoom(&d.pull.space).Message
	default:
		state = fmt.Sprintf("%s of %s have come, through worker %q",
			units.Size(done), units.Size(total), d.source.Worker)
	}
	return wire.Errorf(wire.Cancelled, "still waiting for weights %s: %s", brief(d.hash), state)
}

// troubles names the workers that have failed a download, or have yet to answer.
func (d *download) troubles() (troubles []string) {
	for _, failures := range []map[string]string{d.skipped, d.unreached} {
		for worker, how := range failures {
			troubles = append(troubles, fmt.Sprintf("worker %q: %s", worker, how))
		}
	}
	for p := range d.unanswered {
		troubles = append(troubles, fmt.Sprintf("worker %q has not answered", p.Worker))
	}
	slices.Sort(troubles)
	return troubles[:min(len(troubles), maxFaults)]
}

// Downloads describes the weights that are on their way. It takes the lock.
func (f *Feature) Downloads() (all []wire.DownloadStatus) {
	f.c.Do(func() { all = f.downloadStatus() })
	return all
}

func (f *Feature) downloadStatus() []wire.DownloadStatus {
	all := []wire.DownloadStatus{}
	for _, hash := range slices.Sorted(maps.Keys(f.downloads)) {
		d := f.downloads[hash]
		status := wire.DownloadStatus{Hash: hash, State: cmp.Or(d.state, "seeking"), Runners: []string{}}
		status.DoneBytes, status.TotalBytes = d.progress()
		if d.source != nil {
			status.From = d.source.Worker
		}
		for w := range d.waiters.All() {
			if w.runner != "" {
				status.Runners = append(status.Runners, w.runner)
			}
		}
		all = append(all, status)
	}
	return all
}
