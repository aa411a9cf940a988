package soak

import (
	"context"
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	coordinatorState = "coordinator"
	tokenFile        = "token"
)

func (s *soak) coordinatorCommand() []string {
	return s.network.hosts[coordinatorHost].enter(s.program, "coordinator",
		"--listen", addressOf(coordinatorHost)+":7400", "--state", s.folder.path(coordinatorState),
		"--worker-timeout", "3s", "--stable-window", "100ms", "--log-format", "json")
}

func (s *soak) poolFlags(at site) []string {
	port := 7410 + int(at.name[0]-'a')
	return []string{
		"--listen", fmt.Sprint(addressOf(at.host), ":", port), "--peer-timeout", peerTimeout.String(),
		"--join-file", s.folder.path(tokenFile), "--state", s.folder.path("state-", at.name),
	}
}

func (s *soak) ask(ctx context.Context, request coordinator.Request) (*coordinator.Answer, error) {
	return coordinator.Ask(ctx, s.folder.path(coordinatorState), request, timeout)
}

func (s *soak) writeToken(ctx context.Context) error {
	answer, err := s.ask(ctx, coordinator.Request{Create: &coordinator.TokenOptions{Uses: len(sites)}})
	if err != nil {
		return err
	}
	return os.WriteFile(s.folder.path(tokenFile), []byte(answer.Token), 0o600)
}

// findPoolBehind finds what the pool has yet to learn: that a worker is back, or that a job has ended.
func (s *soak) findPoolBehind(ctx context.Context, f *findings) {
	if !s.pool || len(f.problems) > 0 { // asking is costly
		return
	}
	answer, err := s.ask(ctx, coordinator.Request{})
	if err != nil {
		f.addf("the coordinator does not answer: %v", err)
		return
	}
	if n := len(answer.Status.Workers); n != len(sites) {
		f.addf("the pool has %d workers, not %d", n, len(sites))
	}
	for _, w := range answer.Status.Workers {
		if w.State != state.Available {
			f.addf("worker %s stays %s in the pool", w.Name, w.State)
		}
	}
	for _, unfinished := range []string{wire.JobPending, wire.JobQueued, wire.JobRunning} {
		if n := answer.Status.Jobs[unfinished]; n > 0 {
			f.addf("%d jobs stay %s in the pool's records", n, unfinished)
		}
	}
}

// compareTasks holds the pool's records of jobs against the journal.
func (s *soak) compareTasks(ctx context.Context) error {
	if !s.pool {
		return nil
	}
	answer, err := s.ask(ctx, coordinator.Request{Jobs: new("")})
	if err != nil {
		return fatalViolation{fmt.Errorf("the coordinator does not list its jobs: %w", err)}
	}
	tasks := make(map[string]outcome, len(answer.Tasks))
	for _, task := range answer.Tasks {
		tasks[task.ID] = outcome{task.State, task.Code, task.Attempt}
	}
	s.locked(func() { s.ledger.compareTasks(tasks) })
	return nil
}
