package supervise

import (
	"context"
	"sync"
	"syscall"
	"time"
)

// Kind is a kind of Event.
type Kind int

// The kinds of event.
const (
	Ready Kind = iota // the process has passed its probe
	Died              // it has failed, and another starts after Delay
	Ended             // no other starts
)

// Event is a change in a Service.
type Event struct {
	Name  string
	Kind  Kind
	PID   int
	Exit  Exit  // zero in the Ended of a service that was stopped between processes
	Err   error // why the process did not start
	Delay time.Duration
}

// Probe reports whether a process is ready. It must return when ctx ends.
type Probe func(ctx context.Context, pid int) bool

// A probe is repeated after an eighth of the time waited, within these bounds.
const (
	minProbePause = 5 * time.Millisecond
	maxProbePause = 250 * time.Millisecond
)

// Service is a child that is started again when it fails. Its methods do not
// block, and may be called concurrently and repeatedly.
type Service struct {
	name   string
	spec   Spec
	probe  Probe
	events chan<- Event

	stopping, killing context.Context
	stop, kill        context.CancelFunc
	hangups           chan struct{}
}

// Run starts a service. The caller must receive its events up to Ended.
func Run(name string, spec Spec, probe Probe, events chan<- Event) *Service {
	s := &Service{name: name, spec: spec, probe: probe, events: events, hangups: make(chan struct{}, 1)}
	s.killing, s.kill = context.WithCancel(context.Background())
	s.stopping, s.stop = context.WithCancel(s.killing)
	go s.run()
	return s
}

// Stop sends SIGTERM, once, and prevents any further start.
func (s *Service) Stop() { s.stop() }

// Kill is Stop with SIGKILL.
func (s *Service) Kill() { s.kill() }

// Hangup sends SIGHUP as soon as the process is ready. Before that it may have
// no handler.
func (s *Service) Hangup() {
	select {
	case s.hangups <- struct{}{}:
	default:
	}
}

func (s *Service) run() {
	defer s.kill()
	var policy restarts
	for s.stopping.Err() == nil {
		end, readyAt := s.live()
		var readyFor time.Duration
		if !readyAt.IsZero() {
			readyFor = time.Since(readyAt)
		}
		delay, again := policy.after(end.Exit, !readyAt.IsZero(), readyFor)
		if !again || s.stopping.Err() != nil {
			s.events <- end
			return
		}
		end.Kind, end.Delay = Died, delay
		s.events <- end
		select {
		case <-time.After(delay):
		case <-s.stopping.Done():
		}
	}
	s.events <- Event{Name: s.name, Kind: Ended}
}

// live runs one process to its end.
func (s *Service) live() (end Event, readyAt time.Time) {
	end = Event{Name: s.name, Kind: Ended}
	p, err := Start(s.spec)
	if err != nil {
		end.Exit.Status, end.Err = cannotRun, err
		return end, readyAt
	}
	defer context.AfterFunc(s.stopping, func() { p.Signal(syscall.SIGTERM) })()
	defer context.AfterFunc(s.killing, func() { p.Signal(syscall.SIGKILL) })()

	ctx, cancel := context.WithCancel(s.stopping)
	var watching sync.WaitGroup
	watching.Go(func() {
		if !s.awaitReady(ctx, p.PID()) {
			return
		}
		readyAt = time.Now()
		s.events <- Event{Name: s.name, Kind: Ready, PID: p.PID()}
		for {
			select {
			case <-s.hangups:
				p.Signal(syscall.SIGHUP)
			case <-ctx.Done():
				return
			}
		}
	})
	end.PID, end.Exit = p.PID(), p.Wait()
	cancel()
	watching.Wait()
	return end, readyAt
}

func (s *Service) awaitReady(ctx context.Context, pid int) bool {
	for start := time.Now(); !s.probe(ctx, pid); {
		select {
		case <-time.After(min(max(time.Since(start)/8, minProbePause), maxProbePause)):
		case <-ctx.Done():
			return false
		}
	}
	return true
}
