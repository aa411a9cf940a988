// Package soak holds real workers, producers, consumers and runners to the
// promises of docs/architecture.md while it kills, stops and restarts them.
// docs/internals/reliability.md gives the method.
//
// Invariants:
//   - Every process writes what it does to one pipe, the journal, whose order is that of cause and effect.
//   - A round of faults ends in a rest. Only then is anything called lost or leaked.
//   - The seed fixes the faults. It cannot fix how the processes interleave.
//   - No process outlives Run, nor this process.
package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	longestRound = 10 * time.Second
	// timeout is how long anything may take once no fault is in its way. It is
	// generous, so that a busy machine breaks no promise.
	timeout = 30 * time.Second
)

// PlayCommand is the subcommand of `tensorferry bench` that must call Play.
const PlayCommand = "soak-role"

// Options describes a soak.
type Options struct {
	// Duration is that of the rounds together. The rests add to it.
	Duration time.Duration
	Seed     uint64
	// Progress is told the figures after each round.
	Progress func(doing string)
}

// fatalViolation is a broken promise after which the soak cannot go on.
type fatalViolation struct{ error }

type soak struct {
	Options
	began            time.Time
	dir              *rundir.Dir
	program, spill   string
	journal          *os.File
	marks            chan struct{} // gets a value when the journal's reader comes to a mark
	members          []*member
	workers, clients []*member // the members again, by kind
	abort            context.CancelCauseFunc

	mu     sync.Mutex
	ledger *ledger
	report *Report
}

// Run soaks until the duration is over, or the round in which a promise broke.
// That is in the report, and no error. If ctx ends first, the error comes with
// the report of the rounds so far.
func Run(ctx context.Context, options Options) (_ *Report, err error) {
	if options.Duration < time.Second {
		return nil, wire.Errorf(wire.Invalid, "the duration must be at least 1s, not %v", options.Duration)
	}
	folder, err := os.MkdirTemp("", "tensorferry-soak-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(folder)) }()
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dir, err := rundir.Open(folder)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	s := &soak{Options: options, began: time.Now(), program: program, dir: dir, spill: filepath.Join(folder, "spill")}
	if err := os.Mkdir(s.spill, 0o700); err != nil {
		return nil, err
	}
	s.report = &Report{Seed: s.Seed, Broken: []string{}, FaultsByRole: map[string]map[string]int{}}
	s.ledger = newLedger(s.report)
	err = s.runWithJournal(ctx)
	if errors.As(err, new(fatalViolation)) {
		s.report.Broken = append(s.report.Broken, err.Error())
		err = nil
	} else if err != nil && ctx.Err() == nil {
		return nil, err
	}
	s.report.Seconds = time.Since(s.began).Seconds()
	return s.report, err
}

// runWithJournal runs the soak while the ledger reads the journal, and then kills every process.
func (s *soak) runWithJournal(ctx context.Context) error {
	entries, journal, err := os.Pipe()
	if err != nil {
		return err
	}
	s.journal, s.marks = journal, make(chan struct{}, 1)
	ctx, s.abort = context.WithCancelCause(ctx)
	defer s.abort(nil)
	var reading sync.WaitGroup
	reading.Go(func() { s.read(entries) })
	err = s.run(ctx)
	for _, m := range s.members {
		if m.process != nil {
			m.kill()
		}
	}
	_ = journal.Close()
	reading.Wait()
	_ = entries.Close()
	return cmp.Or(context.Cause(ctx), err)
}

func (s *soak) read(entries io.Reader) {
	decoder := json.NewDecoder(entries)
	for {
		var e entry
		if err := decoder.Decode(&e); err == io.EOF {
			return
		} else if err != nil {
			s.abort(fmt.Errorf("the journal: %w", err))
			_, _ = io.Copy(io.Discard, entries) // or its writers would block
			return
		}
		if e.Event == marked {
			s.marks <- struct{}{}
		} else {
			s.locked(func() { s.ledger.enter(e) })
		}
	}
}

// catchUp returns once the ledger has all that has been written so far.
func (s *soak) catchUp(ctx context.Context) error {
	if err := record(s.journal, entry{Event: marked}); err != nil {
		return err
	}
	select {
	case <-s.marks:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (s *soak) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *soak) run(ctx context.Context) error {
	parts := allParts()
	if err := s.open(ctx, parts); err != nil {
		return err
	}
	planner, rounds := newPlanner(s.Seed, parts), (s.Duration-1)/longestRound+1
	for round := range rounds {
		s.round(ctx, planner.round(s.Duration/rounds), s.Duration/rounds)
		if err := s.rest(ctx); err != nil {
			return err
		}
		var r Report
		s.locked(func() { r = *s.report })
		if len(r.Broken) > 0 {
			return nil
		}
		s.Progress(fmt.Sprintf("%d/%d: %d passes, %d faults", round+1, rounds, r.Passes, r.Faults))
	}
	return s.finish(ctx)
}

// open starts every process, and waits until they can all serve.
func (s *soak) open(ctx context.Context, parts []part) error {
	for i, part := range parts {
		m := &member{part: part, soak: s, index: i}
		s.members = append(s.members, m)
		if part.role == workerRole {
			w := &Worker{Name: part.site.name, Spills: part.site.spills, Lives: 1, Samples: []Sample{}}
			s.workers = append(s.workers, m)
			s.locked(func() { s.report.Workers = append(s.report.Workers, w) })
		} else {
			s.clients = append(s.clients, m)
		}
		if err := m.start(); err != nil {
			return err
		}
	}
	c, err := client.Dialer{Dir: s.dir.Path(), Wait: timeout}.Dial(ctx, sites[0].name)
	if err != nil {
		return err
	}
	if err := errors.Join(c.Deploy(ctx, []byte(graphFile)), c.Close()); err != nil {
		return err
	}
	s.await(ctx, s.findMissing)
	return ctx.Err()
}

func (s *soak) order(line string) {
	for _, m := range s.clients {
		m.order(line)
	}
}

// round has the clients work, and returns once its faults are over.
func (s *soak) round(ctx context.Context, faults [][]fault, length time.Duration) {
	s.order(workOrder)
	start := time.Now()
	watching, stop := context.WithTimeout(ctx, length)
	defer stop()
	var all sync.WaitGroup
	for _, w := range s.report.Workers {
		all.Go(func() { s.watch(watching, w) })
	}
	for i, m := range s.members {
		all.Go(func() {
			for _, f := range faults[i] {
				if !wait.Sleep(ctx, f.at-time.Since(start)) {
					return
				}
				s.locked(func() { s.report.addFault(m.role, f.kind) })
				if err := m.inject(ctx, f); err != nil {
					s.abort(err)
				}
			}
		})
	}
	all.Wait()
}

// watch notes the peaks of a worker's spilled bytes, waiting sends and caches.
func (s *soak) watch(ctx context.Context, w *Worker) {
	for wait.Sleep(ctx, 100*time.Millisecond) {
		if status, err := s.status(ctx, w.Name); err == nil {
			s.locked(func() {
				w.PeakSpilledBytes = max(w.PeakSpilledBytes, status.Arena.SpilledBytes)
				w.PeakWaitingSends = max(w.PeakWaitingSends, status.WaitingSends)
				caches := cacheTotals(status)
				w.PeakEvictions = max(w.PeakEvictions, caches.Evictions)
				w.PeakCacheDiskBytes = max(w.PeakCacheDiskBytes, caches.DiskBytes)
			})
		}
	}
}
