package soak

import (
	"bytes"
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
	theirs, orders, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = theirs.Close() }()
	who := processID{m.role, m.site.name, uint64(m.lives*len(m.soak.members) + m.index)}
	var log bytes.Buffer // a process is silent until it fails
	started, err := proc.Start(proc.Spec{
		Path: m.soak.program, Args: m.args(who), Env: proc.IsolatedEnviron(m.soak.dir.Path()),
		Stdin: theirs, Stdout: m.soak.journal, Stderr: &log,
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
			output := bytes.TrimSpace(log.Bytes())
			m.soak.abort(fatalViolation{fmt.Errorf("%s ended by itself (%v): %.4096s", who, exit, output)})
		}
		_ = orders.Close()
		_ = record(m.soak.journal, entry{Event: died, Who: who})
	}()
	return nil
}

func (m *member) args(who processID) []string {
	if m.role != workerRole {
		number, seed := fmt.Sprint(who.Number), fmt.Sprint(m.soak.Seed)
		return []string{"bench", PlayCommand, string(who.Role), who.Worker, number, seed}
	}
	args := []string{
		"worker", "--name", m.site.name, "--device", "cpu", "--label", labelOf(m.site), "--log-level", "error",
		"--arena", fmt.Sprint(arenaSize), "--segment", fmt.Sprint(segmentSize), "--retire-after", "500ms",
		"--channel-limit", fmt.Sprint(arenaSize * 3 / 4), "--drain-timeout", "500ms",
		"--cache", fmt.Sprint(cacheBudget),
	}
	if m.site.spills {
		args = append(args, "--spill", m.soak.spill, "--spill-after", "20ms", "--cache-disk", fmt.Sprint(cacheDisk))
	}
	return args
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

// inject injects a fault into the member's process, and returns once it is over.
func (m *member) inject(ctx context.Context, f fault) error {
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
	err := m.start()
	m.order(workOrder)
	return err
}
