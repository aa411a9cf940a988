package worker

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	recordEvery = 50 * time.Millisecond
	recordRetry = 250 * time.Millisecond
	// recordTimeout is how long a worker that stops waits for its last outcomes to be acknowledged.
	recordTimeout = time.Second
)

// recordJobs sends the states of the worker's jobs to the pool, each until it is acknowledged.
func (m *membership) recordJobs(changed <-chan struct{}) {
	defer close(m.recorded)
	for m.w.closing.Err() == nil {
		select {
		case <-changed:
		case <-m.w.closing.Done():
		}
		pause := recordEvery
		for wait.Sleep(m.w.closing, pause) && m.flushJobs() != nil {
			pause = recordRetry
		}
	}
	_ = m.flushJobs()
}

// flushJobs sends batches until one is not full.
func (m *membership) flushJobs() error {
	for states := m.w.jobs.Unrecorded(nil, state.MaxTaskBatch); len(states) > 0; {
		batch := state.Batch(states)
		if err := m.Call(state.Report{Tasks: batch}); err != nil {
			return err
		}
		all := len(batch) == len(states) && len(states) < state.MaxTaskBatch
		states = m.w.jobs.Unrecorded(batch, state.MaxTaskBatch)
		if all {
			break
		}
	}
	return nil
}

// Close leaves the pool, once the worker is closing.
func (m *membership) Close() {
	if m.recorded != nil {
		select {
		case <-m.recorded:
		case <-time.After(recordTimeout):
		}
	}
	m.Member.Close()
}

// Runners describes the nodes that are placed here, and then the runners of jobs and of the configuration.
func (m *membership) Runners() (runners []state.Runner) {
	for _, n := range m.w.graphs.PlacedNodes() {
		r := state.Runner{Graph: n.Graph, Node: n.Node, Status: wire.RunnerStarting}
		if n.Running {
			r.Status = wire.RunnerRunning
		} else if n.LastEnd != "" {
			r.Status, r.Reason = wire.RunnerFailed, n.LastEnd
		}
		runners = append(runners, r)
	}
	for _, r := range m.w.runnerStatus() {
		runners = append(runners, state.Runner{
			Name: r.Name, Channel: r.Channel, Graph: r.Graph, Status: r.Status, Reason: r.Reason,
			DoneBytes: r.DoneBytes, TotalBytes: r.TotalBytes,
		})
	}
	return runners
}
