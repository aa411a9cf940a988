package client

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// JobRunner runs the jobs of a channel. If the worker has started this process,
// its configuration gives all but Handle.
type JobRunner struct {
	Channel string
	// Labels add to the worker's. A job must ask for all the MandatoryLabels to come here.
	Labels, MandatoryLabels []string
	// Concurrency is how many jobs it runs at once, each on a goroutine: 1 by default.
	Concurrency int
	// Handle runs a job. Its context ends if the job is cancelled by force or given
	// up. An error fails the job, unless it matches ErrLost or ErrUnavailable: then
	// it is tried again.
	Handle func(ctx context.Context, job *Assignment) error
}

// Assignment is one attempt at a job. Its methods may be called from any goroutine.
type Assignment struct {
	ID      string
	Attempt int // from 1
	// Graph is set if the job is for one. A worker runs those itself.
	Graph string
	// Input is valid until Handle returns.
	Input *Pass
	// Run is the id of the job's run, if it has one.
	Run string
	// Weights has the hashes that the job names. Client.Weights gives each without a download.
	Weights []string
	// Secrets are the job's. The worker hides them in whatever the runner reports.
	Secrets map[string]string

	c       *Client
	attempt wire.Attempt
	abort   context.CancelFunc
	stop    atomic.Pointer[wire.Halt] // nil until it is asked to
	result  atomic.Pointer[Message]

	mu       sync.Mutex
	cleanups []func()
}

// SetResult gives the job's result, which is sent once Handle has returned nil.
// The tensors must not change until then, and may be those of Input.
func (a *Assignment) SetResult(tensors []tensor.Tensor, metadata map[string]string) {
	a.result.Store(&Message{Tensors: tensors, Metadata: metadata})
}

// Cleanup has f called once Handle has returned and the result has been sent, so that
// the result's memory can be freed. Functions are called last to first.
func (a *Assignment) Cleanup(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.cleanups = append(a.cleanups, f)
}

func (a *Assignment) cleanUp() {
	a.mu.Lock()
	cleanups := a.cleanups
	a.mu.Unlock()
	for _, f := range slices.Backward(cleanups) {
		f()
	}
}

// Log sends a line to the job's submitter, if the rate allows. Its stream is "stdout".
func (a *Assignment) Log(text string) { a.log(wire.Stdout, text) }

// LogStderr is Log for the stream "stderr".
func (a *Assignment) LogStderr(text string) { a.log(wire.Stderr, text) }

func (a *Assignment) log(stream, text string) {
	a.report(wire.JobReport{Logs: []wire.LogLine{{Text: wire.Clip(text, wire.MaxReason), Stream: stream}}})
}

// Progress says how far the whole job has come.
func (a *Assignment) Progress(done, total uint64) {
	a.report(wire.JobReport{Progress: wire.JobProgress{Name: "job", Done: done, Total: total}})
}

// Step says which step the job is at, and how far that has come. If the job has been
// asked to stop, it returns an error that matches ErrCancelled, which Handle should return.
func (a *Assignment) Step(name string, done, total uint64) error {
	if stop := a.stop.Load(); stop != nil && stop.Reason != "" {
		return wire.Errorf(wire.Cancelled, "job %s has been cancelled: %s", a.ID, stop.Reason)
	} else if stop != nil {
		return wire.Errorf(wire.Cancelled, "job %s has been cancelled", a.ID)
	}
	a.report(wire.JobReport{Step: wire.JobProgress{Name: wire.Clip(name, wire.MaxName), Done: done, Total: total}})
	return nil
}

func (a *Assignment) report(f wire.JobReport) {
	f.Attempt = a.attempt
	a.c.home.conn.Post(&f)
}

// ServeJobs runs jobs until ctx ends, the worker is lost, or the worker no longer
// needs the runner, which gives nil. Jobs that it has not finished are tried again,
// and those that never reached Handle lose no attempt by that. It returns once no Handle is running.
func (c *Client) ServeJobs(ctx context.Context, r JobRunner) error {
	if r.Handle == nil || r.Concurrency < 0 {
		return wire.Errorf(wire.Invalid, "the runner has no Handle, or a negative Concurrency")
	}
	in := openInbox(c)
	ctx, abort := context.WithCancel(ctx)
	var handlers sync.WaitGroup
	running := &runningJobs{in: in, jobs: make(map[wire.Attempt]*Assignment)}
	c.mu.Lock()
	in.beforeLeave = running.end
	c.mu.Unlock()
	defer func() {
		running.end()
		in.close(ErrClosed)
		abort()
		handlers.Wait()
	}()
	enlist := &wire.Enlist{
		ID: in.id, Channel: r.Channel, Labels: r.Labels, Mandatory: r.MandatoryLabels,
		Limit: r.Concurrency, Runner: os.Getenv("TENSORFERRY_RUNNER"),
	}
	if _, err := c.ask(ctx, in.id, enlist); err != nil {
		return err
	}
	return in.serve(ctx, func(item inboxItem) error {
		switch f := item.frame.(type) {
		case *wire.Assign:
			if len(item.passes) != 1 || item.passes[0] == nil {
				return unexpected(c.worker, enlist)
			}
			own, cancel := context.WithCancel(ctx)
			a := &Assignment{
				ID: f.Attempt.Job, Attempt: f.Attempt.Number, Graph: f.Graph, Input: item.passes[0],
				Run: f.Run, Weights: f.Weights, Secrets: make(map[string]string),
				c: c, attempt: f.Attempt, abort: cancel,
			}
			for _, secret := range f.Secrets {
				a.Secrets[secret.Name] = secret.Value
			}
			if !running.add(a) {
				cancel()
				item.release()
				return nil
			}
			handlers.Go(func() {
				defer running.remove(a)
				a.run(own, r.Handle)
			})
		case *wire.Halt:
			running.halt(f)
		}
		return nil
	})
}

// runningJobs is the jobs that a runner has begun and not ended.
type runningJobs struct {
	in *inbox

	mu    sync.Mutex // locked after Client.mu
	jobs  map[wire.Attempt]*Assignment
	ended bool
}

// add reports whether the job may begin.
func (s *runningJobs) add(a *Assignment) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended {
		s.jobs[a.attempt] = a
	}
	return !s.ended
}

func (s *runningJobs) remove(a *Assignment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.jobs, a.attempt)
}

func (s *runningJobs) halt(f *wire.Halt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := s.jobs[f.Attempt]; a != nil {
		a.stop.Store(f)
		if f.Urge == wire.AtOnce {
			a.abort()
		}
	}
}

// end tells the worker, once, which jobs are interrupted. It takes the others back as never begun.
func (s *runningJobs) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return
	}
	s.ended = true
	for _, a := range s.jobs {
		a.report(wire.JobReport{Phase: wire.Interrupted, Error: wire.Errorf(wire.Cancelled, "it has stopped serving")})
	}
	s.in.c.home.conn.Post(&wire.Cancel{ID: s.in.id, Undo: true})
}

func (a *Assignment) run(ctx context.Context, handle func(context.Context, *Assignment) error) {
	defer a.abort()
	defer a.cleanUp()
	err := handle(ctx, a)
	if result := a.result.Load(); err == nil && result != nil {
		receipt := a.c.enclose(ctx, &wire.JobResult{Attempt: a.attempt}, *result, wire.Send{})
		err = soleFailure(receipt.Accepted(context.Background()))
	}
	_ = a.Input.Close()
	end := wire.JobReport{Phase: wire.Completed, Error: wire.AsError(err)}
	end.Error.Message = wire.Clip(end.Error.Message, wire.MaxReason)
	switch {
	case err == nil:
	case ctx.Err() != nil, errors.Is(err, ErrLost), errors.Is(err, ErrUnavailable), errors.Is(err, ErrClosed):
		end.Phase = wire.Interrupted
	default:
		end.Phase = wire.Failed
	}
	a.report(end)
}
