// Package soak holds real workers, producers, consumers and runners to the
// promises of docs/architecture.md while it kills, stops and restarts them,
// and cuts the links between their hosts.
// docs/internals/reliability.md gives the method.
//
// Invariants:
//   - Every process writes what it does to one pipe, the journal, whose order is that of cause and effect.
//   - A round of faults ends in a rest. Only then is anything called lost or leaked.
//   - The seed fixes the faults. It cannot fix how the processes interleave.
//   - Every process, namespace and file goes when Run returns, or when this process dies.
//   - Only namespaces that the soak has made get addresses, routes or faults.
package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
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
	// Hosts is 1, or 3 for a pool in network namespaces.
	Hosts int
	// Python, unless empty, is the interpreter of further clients.
	Python string
	// WorkerFlags go to every worker, after the soak's own.
	WorkerFlags []string
	// Log, unless nil, gets the faults, the failures, and what the processes log.
	Log io.Writer
	// Progress is told the figures after each round.
	Progress func(doing string)
}

// fatalViolation is a broken promise after which the soak cannot go on.
type fatalViolation struct{ error }

type soak struct {
	Options
	layout
	began   time.Time
	program string
	folder  folder
	dirs    []*rundir.Dir // of each host
	network *network      // of a pool
	journal *os.File
	marks   chan struct{} // gets a value when the journal's reader comes to a mark
	abort   context.CancelCauseFunc
	logging sync.Mutex

	members          []*member
	workers, clients []*member // those of these kinds that the soak starts itself

	mu         sync.Mutex
	ledger     *ledger
	report     *Report
	supervised map[string]*supervisedProcess // by worker
}

// Run soaks until the duration is over, or the round in which a promise broke.
// That is in the report, and no error. If ctx ends first, the error comes with
// the report of the rounds so far.
func Run(ctx context.Context, options Options) (_ *Report, err error) {
	if options.Duration < time.Second {
		return nil, wire.Errorf(wire.Invalid, "the duration must be at least 1s, not %v", options.Duration)
	} else if options.Hosts != 1 && options.Hosts != poolHosts {
		return nil, wire.Errorf(wire.Invalid, "there must be 1 host or %d, not %d", poolHosts, options.Hosts)
	}
	s := &soak{
		Options: options, layout: layout{pool: options.Hosts > 1, python: options.Python != ""},
		began: time.Now(), marks: make(chan struct{}, 1), supervised: map[string]*supervisedProcess{},
		report: &Report{
			Seed: options.Seed, Hosts: options.Hosts, Broken: []string{}, FaultsByRole: map[string]map[string]int{},
		},
	}
	s.ledger = newLedger(s.layout, s.report)
	s.program, err = os.Executable()
	if err != nil {
		return nil, err
	}
	path, err := os.MkdirTemp("", "tensorferry-soak-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(path)) }()
	s.folder = folder(path)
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

// runWithJournal runs the soak while the ledger reads the journal, and then ends every process.
func (s *soak) runWithJournal(ctx context.Context) error {
	entries, journal, err := s.folder.openJournal()
	if err != nil {
		return err
	}
	defer func() { _ = entries.Close() }()
	s.journal = journal
	cleaner, err := s.folder.startCleaner(s.program, entries)
	if err != nil {
		return errors.Join(err, journal.Close())
	}
	ctx, s.abort = context.WithCancelCause(ctx)
	defer s.abort(nil)
	var reading sync.WaitGroup
	reading.Go(func() { s.read(entries) })
	err = s.run(ctx)
	s.close()
	reading.Wait()
	_ = cleaner.Wait() // Run removes what it may have left
	return cmp.Or(context.Cause(ctx), err)
}

// prepare makes the hosts, and the files that the processes need.
func (s *soak) prepare(ctx context.Context) (err error) {
	if s.python {
		if err := s.preparePython(ctx); err != nil {
			return err
		}
	}
	if s.pool {
		s.network, err = newNetwork()
		if err != nil {
			return fmt.Errorf("cannot make the hosts: %w", err)
		}
	}
	for host := range s.Hosts {
		dir, err := rundir.Open(s.folder.runtime(host))
		if err != nil {
			return err
		}
		s.dirs = append(s.dirs, dir)
	}
	for _, at := range sites {
		err = errors.Join(err, s.writeConfig(at))
	}
	return errors.Join(err, os.Mkdir(s.folder.spill(), 0o700), s.folder.writeWeights())
}

func (s *soak) close() {
	for _, m := range s.members {
		if m.process != nil {
			m.kill()
		}
	}
	if s.network != nil {
		s.network.close()
	}
	for _, dir := range s.dirs {
		dir.Close()
	}
	_ = s.journal.Close()
}

func (s *soak) dirOf(worker string) *rundir.Dir { return s.dirs[s.hostOf(worker)] }

// withClient does something as a further client of a worker.
func (s *soak) withClient(ctx context.Context, worker string, do func(context.Context, *client.Client) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c, err := client.Dialer{Dir: s.dirOf(worker).Path(), Wait: timeout}.Dial(ctx, worker)
	if err != nil {
		return err
	}
	return errors.Join(do(ctx, c), c.Close())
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
		if e.Code != "" {
			s.logf("%s: %s, %s to %s, %s: %s", e.Who, e.Event, e.ID, e.To, e.Code, e.Detail)
		}
		switch e.Event {
		case marked:
			s.marks <- struct{}{}
		case serving:
			s.locked(func() { s.noteSupervised(e.Who) })
		default:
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
	if err := s.open(ctx); err != nil {
		return err
	}
	if s.Duration >= fewestSamples*longestRound {
		if err := s.fillHistories(ctx); err != nil {
			return err
		}
	}
	planner, rounds := newPlanner(s.Seed, s.parts()), (s.Duration-1)/longestRound+1
	for round := range rounds {
		if len(s.figures().Broken) > 0 {
			return nil
		}
		s.round(ctx, planner.round(s.Duration/rounds), s.Duration/rounds)
		if err := s.rest(ctx); err != nil {
			return err
		}
		if err := s.sampleWorkers(); err != nil {
			return err
		}
		r := s.figures()
		s.Progress(fmt.Sprintf("%d/%d: %d passes, %d faults", round+1, rounds, r.Passes, r.Faults))
	}
	if len(s.figures().Broken) > 0 {
		return nil
	}
	return s.finish(ctx)
}

func (s *soak) figures() (r Report) {
	s.locked(func() { r = *s.report })
	return r
}

// open starts every process, and waits until they can all serve.
func (s *soak) open(ctx context.Context) error {
	if err := s.prepare(ctx); err != nil {
		return err
	}
	for i, part := range s.parts() {
		s.members = append(s.members, &member{part: part, soak: s, index: i})
	}
	for _, m := range s.members {
		if err := s.add(ctx, m); err != nil {
			return err
		}
	}
	s.await(ctx, s.findPoolBehind)
	err := s.withClient(ctx, sites[0].name, func(ctx context.Context, c *client.Client) error {
		return c.Deploy(ctx, []byte(graphFile))
	})
	if err != nil {
		return err
	}
	s.await(ctx, s.findMissing)
	return ctx.Err()
}

// add starts a member's first process, if the soak is to start it.
func (s *soak) add(ctx context.Context, m *member) error {
	switch m.role {
	case linkRole, supervisedRole:
		return nil
	case coordinatorRole:
		if err := m.start(); err != nil {
			return err
		}
		return s.writeToken(ctx)
	case workerRole:
		w := &Worker{Name: m.site.name, Spills: m.site.spills, Lives: 1, Samples: []Sample{}}
		s.workers = append(s.workers, m)
		s.locked(func() { s.report.Workers = append(s.report.Workers, w) })
	default:
		s.clients = append(s.clients, m)
	}
	return m.start()
}

// fillHistories is a round without faults, in which the steady workers get as many jobs as
// they remember. Their memory has no reason to grow after that.
func (s *soak) fillHistories(ctx context.Context) error {
	s.Progress("filling the workers' histories of jobs")
	filling := slices.DeleteFunc(slices.Clone(s.clients), func(m *member) bool {
		return m.role != producerRole || m.site.killable
	})
	for _, m := range filling {
		m.order(jobsOrder)
	}
	before, progressed := 0, time.Now()
	for len(filling) > 0 && wait.Sleep(ctx, 100*time.Millisecond) {
		total := 0
		filling = slices.DeleteFunc(filling, func(m *member) bool {
			var accepted int
			s.locked(func() { accepted = s.ledger.jobs[m.site.name].accepted })
			total += accepted
			if accepted > rememberedJobs {
				m.order(workOrder) // or its jobs would keep the runners from the other's
			}
			return accepted > rememberedJobs
		})
		if total != before {
			before, progressed = total, time.Now()
		} else if time.Since(progressed) > timeout {
			return fatalViolation{fmt.Errorf("no job has been accepted for %v", timeout)}
		}
	}
	return s.rest(ctx)
}

func (s *soak) order(line string) {
	for _, m := range s.clients {
		m.order(line)
	}
}

// round has the clients work, and returns once its faults are over.
func (s *soak) round(ctx context.Context, faults [][]fault, length time.Duration) {
	s.logf("round")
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
	for wait.Sleep(ctx, 200*time.Millisecond) {
		if status, err := s.status(ctx, w.Name); err == nil {
			s.locked(func() {
				w.PeakSpilledBytes = max(w.PeakSpilledBytes, status.Arena.SpilledBytes)
				w.PeakWaitingSends = max(w.PeakWaitingSends, status.WaitingSends)
				caches := cacheTotals(status)
				w.PeakEvictions = max(w.PeakEvictions, caches.Evictions)
				w.PeakCacheDiskBytes = max(w.PeakCacheDiskBytes, caches.DiskBytes)
				w.PeakWeightsPulls = max(w.PeakWeightsPulls, status.Cache.Pulls)
				w.PeakPulledBytes = max(w.PeakPulledBytes, status.BytesPulled)
			})
		}
	}
}
