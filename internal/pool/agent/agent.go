package agent

import (
	"context"
	"encoding/json"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Config describes the worker.
type Config struct {
	Name, Life string
	Dir        string // its runtime directory, through which the agent is its client
	Arena      int64  // which also bounds the inputs that are on their way
	Spill      string // the folder in which those wait; by default the temporary one

	// Admit fails unless the worker serves.
	Admit func() error
	// Check refuses a job that is malformed.
	Check func(*wire.Job) error
	// Drain drains the worker, which exits when the agent calls End.
	Drain  func(timeout time.Duration) wire.DrainReport
	End    func(error)
	Reload func(drain bool, timeout time.Duration) wire.ReloadReport
}

// Agent serves the coordinators' requests of one worker.
type Agent struct {
	config   Config
	room     *semaphore.Weighted // for inputs, in bytes
	commands commands
}

// New returns an agent.
func New(config Config) *Agent {
	return &Agent{config: config, room: semaphore.NewWeighted(config.Arena + maxHeader)}
}

// session is one request.
type session struct {
	*Agent
	Request
	stream *stream

	sending  sync.Mutex
	answered bool   // the last reply has been sent, so no heartbeat may follow
	finally  func() // runs after that
}

// Serve answers the request on a connection, whose other end has proved that it has the pool's key.
func (a *Agent) Serve(ctx context.Context, conn net.Conn) {
	s := &session{Agent: a, stream: newStream(conn), finally: func() {}}
	if s.stream.receive(&s.Request) != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var beating sync.WaitGroup
	defer beating.Wait()
	defer cancel()
	beating.Go(func() {
		defer cancel() // a coordinator that has hung up is noticed here
		for wait.Sleep(ctx, members.BeatEvery) {
			if s.send(Reply{}, false) != nil {
				return
			}
		}
	})
	reply, err := s.answer(ctx)
	if err != nil {
		reply = Reply{Error: new(wire.AsError(err))}
	}
	_ = s.send(reply, true)
	s.finally()
}

// send does nothing after the last reply.
func (s *session) send(reply Reply, last bool) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	if s.answered {
		return nil
	}
	s.answered = last
	return s.stream.send(reply)
}

func (s *session) answer(ctx context.Context) (Reply, error) {
	if s.Life != s.config.Life {
		return Reply{}, wire.Errorf(wire.Stale, "worker %q has restarted since it was asked", s.config.Name)
	} else if err := s.config.Admit(); err != nil {
		return Reply{}, err
	}
	switch {
	case s.Drain != nil:
		return s.once(ctx, func() (Reply, error) {
			report := s.config.Drain(s.Drain.Timeout)
			s.finally = func() { s.config.End(report.Err()) }
			return answerOf(report)
		})
	case s.Reload != nil:
		return s.once(ctx, func() (Reply, error) { return answerOf(s.config.Reload(s.Reload.Drain, s.Reload.Timeout)) })
	case s.Submit != nil:
		return s.withClient(ctx, s.submit)
	case s.Cancel != nil:
		return s.once(ctx, func() (Reply, error) { return s.withClient(ctx, s.cancel) })
	case s.Watch != nil:
		return s.withClient(ctx, s.watch)
	case s.Fetch != nil:
		return s.withClient(ctx, s.fetch)
	case s.Drop != nil:
		return s.once(ctx, func() (Reply, error) { return s.withClient(ctx, s.drop) })
	}
	return Reply{}, wire.Errorf(wire.Invalid, "worker %q is too old to know this request", s.config.Name)
}

func (s *session) once(ctx context.Context, run func() (Reply, error)) (Reply, error) {
	return s.commands.once(ctx, s.Command, run)
}

func answerOf(value any) (Reply, error) {
	answer, err := json.Marshal(value)
	return Reply{Answer: answer}, err
}
