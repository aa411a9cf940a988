package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/wait"
)

// The arena is small enough that one stalled consumer fills it.
const (
	arenaSize   = 8 << 20
	segmentSize = 2 << 20
)

// member is a part, and the process that has it now. One goroutine at a time uses it.
type member struct {
	part
	soak  *soak
	index int
	lives int
	*process
}

type process struct {
	*proc.Process
	id     processID
	orders *os.File
	sent   atomic.Int32  // the signal that is to end it
	reaped chan struct{} // closed once its death is in the journal
}

func (m *member) start() error {
	s := m.soak
	theirs, orders, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = theirs.Close() }()
	who := processID{m.role, m.site.name, uint64(m.lives*len(s.members) + m.index)}
	log := &processLog{soak: s, who: who}
	words := m.command(who)
	started, err := proc.Start(proc.Spec{
		Path: words[0], Args: words[1:], Env: proc.IsolatedEnviron(s.dirOf(m.site.name).Path()),
		Stdin: theirs, Stdout: s.journal, Stderr: log,
	})
	if err != nil {
		return errors.Join(err, orders.Close())
	}
	p := &process{Process: started, id: who, orders: orders, reaped: make(chan struct{})}
	m.process = p
	m.lives++
	go func() {
		defer close(p.reaped)
		if exit := p.Wait(); !expected(exit, syscall.Signal(p.sent.Load()), who.Role) {
			s.abort(fatalViolation{fmt.Errorf("%s ended by itself (%v): %s", who, exit, log.lastWords())})
		}
		_ = orders.Close()
		_ = record(s.journal, entry{Event: died, Who: who})
	}()
	return nil
}

func (m *member) command(who processID) []string {
	s := m.soak
	switch m.role {
	case coordinatorRole:
		return s.coordinatorCommand()
	case workerRole:
		return s.workerCommand(m.site)
	}
	return s.clientCommand(who, m.role == pythonRole)
}

func (s *soak) clientCommand(who processID, python bool) []string {
	words := []string{s.program, "bench", PlayCommand}
	if python {
		words = []string{s.Python, s.folder.path(pythonFile)}
	}
	return append(words, string(who.Role), string(s.folder), who.Worker, fmt.Sprint(who.Number), fmt.Sprint(s.Seed))
}

func (s *soak) workerCommand(at site) []string {
	words := []string{
		s.program, "worker", "--name", at.name, "--device", "cpu", "--label", labelOf(at), "--log-format", "json",
		"--arena", fmt.Sprint(arenaSize), "--segment", fmt.Sprint(segmentSize), "--retire-after", "500ms",
		"--channel-limit", fmt.Sprint(arenaSize * 3 / 4), "--drain-timeout", "500ms",
		"--cache", fmt.Sprint(cacheBudget), "--config", s.folder.config(at.name),
	}
	if at.spills {
		words = append(words, "--spill", s.folder.spill(), "--spill-after", "20ms",
			"--cache-disk", fmt.Sprint(cacheDisk))
	}
	if s.pool {
		words = s.network.hosts[at.host].enter(append(words, s.poolFlags(at)...)...)
	}
	return append(words, s.WorkerFlags...)
}

// expected reports whether a process has ended as the signal sent to it, if any, asks.
func expected(exit proc.Exit, sent syscall.Signal, role role) bool {
	cutShort := role == workerRole && exit.Status == 1 // its drain
	return sent != 0 && exit.Signal == sent || sent == syscall.SIGTERM && (exit.Status == 0 || cutShort)
}

// order fails only if the process has ended, which is noticed anyway.
func (p *process) order(line string) { _, _ = fmt.Fprintln(p.orders, line) }

func (p *process) kill() {
	p.sent.Store(int32(syscall.SIGKILL))
	p.Signal(syscall.SIGKILL)
	<-p.reaped
}

func (p *process) terminate(ctx context.Context) error {
	p.sent.Store(int32(syscall.SIGTERM))
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.reaped:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(timeout):
		return fatalViolation{fmt.Errorf("%s still runs %v after SIGTERM", p.id, timeout)}
	}
}

// inject injects a fault into the member's part, and returns once it is over.
func (m *member) inject(ctx context.Context, f fault) error {
	if m.role == supervisedRole {
		return m.injectSupervised(ctx, f)
	}
	m.count(f)
	if m.role == linkRole {
		return m.soak.network.inject(ctx, m.ends, f)
	}
	switch f.kind {
	case stop, hang:
		m.Signal(syscall.SIGSTOP)
	case kill:
		m.kill()
	case restart:
		if err := m.terminate(ctx); err != nil {
			return err
		}
	}
	if !wait.Sleep(ctx, f.lasts) {
		return ctx.Err()
	}
	switch f.kind {
	case stop:
		m.Signal(syscall.SIGCONT)
		return nil
	case hang:
		m.kill()
	}
	if err := m.start(); err != nil {
		return err
	}
	m.order(workOrder)
	return nil
}

func (m *member) count(f fault) {
	m.soak.locked(func() { m.soak.report.addFault(m.role, f.kind) })
	if m.role == linkRole {
		m.soak.logf("fault: link %v, %+v", m.ends, f)
	} else {
		m.soak.logf("fault: %s-%s, %+v", m.role, m.site.name, f)
	}
}
