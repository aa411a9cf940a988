package soak

import (
	"context"
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/internal/pool/api"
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

// askPool calls the coordinator's API.
func askPool[T any](ctx context.Context, s *soak, call func(*api.Client, context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return call(api.Local(s.folder.path(coordinatorState)), ctx)
}

// writeToken waits for the coordinator, and has it make the workers' token.
func (s *soak) writeToken(ctx context.Context) error {
	s.await(ctx, func(ctx context.Context, f *findings) {
		if _, err := askPool(ctx, s, (*api.Client).Status); err != nil {
			f.addf("the coordinator does not start: %v", err)
		}
	})
	made, err := askPool(ctx, s, func(pool *api.Client, ctx context.Context) (api.NewToken, error) {
		return pool.CreateToken(ctx, api.TokenOptions{Uses: len(sites)})
	})
	if err != nil {
		return err
	}
	return os.WriteFile(s.folder.path(tokenFile), []byte(made.Token), 0o600)
}

// findPoolBehind finds what the pool has yet to learn: that a worker is back, or that a job has ended.
func (s *soak) findPoolBehind(ctx context.Context, f *findings) {
	if !s.pool || len(f.problems) > 0 { // asking is costly
		return
	}
	status, err := askPool(ctx, s, (*api.Client).Status)
	if err != nil {
		f.addf("the coordinator does not answer: %v", err)
		return
	}
	if n := len(status.Workers); n != len(sites) {
		f.addf("the pool has %d workers, not %d", n, len(sites))
	}
	for _, w := range status.Workers {
		if w.State != state.Available {
			f.addf("worker %s stays %s in the pool", w.Name, w.State)
		}
	}
	for _, unfinished := range []string{wire.JobPending, wire.JobPreparing, wire.JobQueued, wire.JobRunning} {
		if n := status.Jobs[unfinished]; n > 0 {
			f.addf("%d jobs stay %s in the pool's records", n, unfinished)
		}
	}
}

// compareTasks holds the pool's records of jobs against the journal.
func (s *soak) compareTasks(ctx context.Context) error {
	if !s.pool {
		return nil
	}
	records, err := askPool(ctx, s, (*api.Client).Jobs)
	if err != nil {
		return fatalViolation{fmt.Errorf("the coordinator does not list its jobs: %w", err)}
	}
	tasks := make(map[string]outcome, len(records))
	for _, task := range records {
		tasks[task.ID] = outcome{task.State, task.Code, task.Attempt}
	}
	s.locked(func() { s.ledger.compareTasks(tasks) })
	return nil
}
