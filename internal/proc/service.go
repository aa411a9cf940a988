package proc

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tensorferry/tensorferry/internal/wait"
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
	// Stopped says that it was the signal of Stop that ended the process.
	Stopped bool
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

	stopping context.Context
	stop     context.CancelFunc
	hangups  chan struct{}

	mu      sync.Mutex
	process *Process       // the latest
	signal  syscall.Signal // of the latest Stop
}

// Run starts a service. The caller must receive its events up to Ended.
func Run(name string, spec Spec, probe Probe, events chan<- Event) *Service {
	s := &Service{name: name, spec: spec, probe: probe, events: events, hangups: make(chan struct{}, 1)}
	s.stopping, s.stop = context.WithCancel(context.Background())
	go s.run()
	return s
}

// Stop sends a signal, and prevents any further start.
func (s *Service) Stop(signal syscall.Signal) {
	s.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.signal = signal
	if s.process != nil {
		s.process.Signal(signal)
	}
}

// adopt makes a process the service's, and passes on a Stop that it has just missed.
func (s *Service) adopt(p *Process) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.process = p
	if s.signal != 0 {
		p.Signal(s.signal)
	}
}

// Hangup sends SIGHUP as soon as the process is ready. Before that it may have
// no handler.
func (s *Service) Hangup() {
	wait.Wake(s.hangups)
}

func (s *Service) run() {
	defer s.stop()
	var policy restarts
	for s.stopping.Err() == nil {
		end, readyAt := s.live()
		var readyFor time.Duration
		if !readyAt.IsZero() {
			readyFor = time.Since(readyAt)
		}
		delay, again := policy.after(end.Exit, !readyAt.IsZero(), readyFor)
		if !again || s.stopping.Err() != nil {
			s.mu.Lock()
			end.Stopped = s.signal != 0 && s.signal == end.Exit.Signal
			s.mu.Unlock()
			s.events <- end
			return
		}
		end.Kind, end.Delay = Died, delay
		s.events <- end
		wait.Sleep(s.stopping, delay)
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
	s.adopt(p)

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
	// Each pause is about an eighth of the wait so far.
	pauses := backoff.ExponentialBackOff{InitialInterval: minProbePause, Multiplier: 1.125, MaxInterval: maxProbePause}
	for !s.probe(ctx, pid) {
		if !wait.Sleep(ctx, pauses.NextBackOff()) {
			return false
		}
	}
	return true
}
