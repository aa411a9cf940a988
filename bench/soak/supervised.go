package soak

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const supervisedChannel = "supervised"

// supervisedProcess is a runner that a worker has started. It is known from its first job on.
type supervisedProcess struct {
	*os.Process
	id processID
}

// writeConfig gives a worker its supervised runner.
func (s *soak) writeConfig(at site) error {
	command := s.clientCommand(processID{Role: supervisedRole, Worker: at.name}, s.python && at.python)
	dir, err := os.Getwd() // so that a relative path means the same as to the other processes
	if err != nil {
		return err
	}
	runner := map[string]any{
		"name": "supervised", "command": command, "dir": dir, "channel": supervisedChannel, "concurrency": 4, "min": 1,
		"env": map[string]string{"SOAK_WRITTEN": time.Now().String()}, // so that a reload finds it changed
	}
	text, err := json.Marshal(map[string]any{"runners": []any{runner}})
	if err != nil {
		return err
	}
	return os.WriteFile(s.folder.config(at.name), text, 0o600)
}

// renewSupervised has a worker replace its supervised runner by a reload, once that has been restarted a
// few times. Otherwise the delay before each restart would go on doubling, and the runner would mostly be away.
func (m *member) renewSupervised(ctx context.Context) error {
	const mostRestarts = 2
	status, err := m.soak.status(ctx, m.site.name)
	if err != nil {
		return nil // the worker is starting, or else the rest will find it missing
	}
	if !slices.ContainsFunc(status.Runners, func(r wire.RunnerStatus) bool { return r.Restarts > mostRestarts }) {
		return nil
	}
	if err := m.soak.writeConfig(m.site); err != nil {
		return err
	}
	m.Signal(syscall.SIGHUP)
	return nil
}

// dismissSupervised has a worker stop its supervised runner.
func (m *member) dismissSupervised() error {
	if err := os.WriteFile(m.soak.folder.config(m.site.name), []byte("runners: []\n"), 0o600); err != nil {
		return err
	}
	m.Signal(syscall.SIGHUP)
	return nil
}

// noteSupervised takes note of a runner, whose number is its process id. The caller has the lock.
func (s *soak) noteSupervised(who processID) {
	if p, err := os.FindProcess(int(who.Number)); err == nil {
		s.supervised[who.Worker] = &supervisedProcess{p, who}
	}
}

// supervisedOf returns a worker's supervised runner, or nil if none is known to be alive.
func (s *soak) supervisedOf(worker string) (p *supervisedProcess) {
	s.locked(func() { p = s.supervised[worker] })
	if p == nil || p.Signal(syscall.Signal(0)) != nil {
		return nil
	}
	return p
}

// injectSupervised leaves the next start to the worker. A fault that finds no process does not count.
func (m *member) injectSupervised(ctx context.Context, f fault) error {
	p := m.soak.supervisedOf(m.site.name)
	if p == nil {
		return nil
	}
	m.count(f)
	if f.kind == stop || f.kind == hang {
		_ = p.Signal(syscall.SIGSTOP) // a signal fails only if the worker has ended the process
		wait.Sleep(ctx, f.lasts)
	}
	switch f.kind {
	case stop:
		_ = p.Signal(syscall.SIGCONT)
		return nil
	case restart:
		_ = p.Signal(syscall.SIGTERM)
	default:
		_ = p.Kill()
	}
	return record(m.soak.journal, entry{Event: died, Who: p.id})
}
