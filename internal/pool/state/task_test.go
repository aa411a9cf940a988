package state

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func report(t *testing.T, s *State, states ...wire.JobStatus) *State {
	t.Helper()
	events, err := s.Record("a", states)
	require.NoError(t, err)
	return apply(t, s, events...)
}

func runSagas(t *testing.T, s *State, now time.Time) *State {
	for events := s.taskSagas(now); len(events) > 0; events = s.taskSagas(now) {
		s = apply(t, s, events...)
	}
	return s
}

func withOwner(t *testing.T) *State {
	return apply(t, new(State), WorkerJoined{Name: "a"}, WorkerConnected{Name: "a", Session: "s", Life: "a/1-"})
}

func TestATaskHasOneOutcomeHoweverItsReportsRepeat(t *testing.T) {
	running := wire.JobStatus{ID: "a/1-1", State: wire.JobRunning, Attempt: 2, Worker: "b", Demand: wire.Demand{Graph: "g"}, Submitted: epoch}
	stale, done := running, running
	stale.Attempt, done.State, done.Ended = 1, wire.JobCompleted, epoch
	other := done
	other.State, other.Attempt = wire.JobFailed, 3

	s := report(t, apply(t, withOwner(t), InstanceCreated{Instance{Name: "g", ID: 7}}), running)
	require.Same(t, s, report(t, s, running, stale))
	s = runSagas(t, report(t, s, done), epoch)
	require.Same(t, s, report(t, s, done, running, other))
	require.Equal(t, []Task{{done, []Preparation{{Task: "a/1-1", Instance: 7}, {Task: "a/1-1", Instance: 7, Worker: "b"}}}}, s.Jobs("a/1-1"))
	_, err := s.Record("b", []wire.JobStatus{running})
	require.ErrorContains(t, err, "does not own")
}

func TestATaskFailsOnlyOnceItsOwnerCannotReturn(t *testing.T) {
	s := report(t, withOwner(t), wire.JobStatus{ID: "a/1-1", State: wire.JobPending, Attempt: 1, Submitted: epoch})
	for want, next := range map[string]Event{
		wire.JobPending: WorkerStateChanged{"a", "s", Lost},
		wire.JobFailed:  WorkerConnected{Name: "a", Life: "a/2-"},
	} {
		require.Equal(t, want, runSagas(t, apply(t, s, next), epoch.Add(time.Hour)).Tasks["a/1-1"].State)
	}
}

func TestOldTasksAreForgotten(t *testing.T) {
	s := withOwner(t)
	for batch := range maxEndedTasks/MaxTaskBatch + 2 {
		states := make([]wire.JobStatus, MaxTaskBatch)
		for i := range states {
			states[i] = wire.JobStatus{ID: fmt.Sprint("a/1-", batch, "-", i), State: wire.JobCompleted, Attempt: 1, Ended: epoch.Add(time.Duration(batch))}
		}
		s = report(t, s, states...)
	}
	s = runSagas(t, s, epoch)
	require.Len(t, s.Tasks, maxEndedTasks)
	require.NotContains(t, s.Tasks, "a/1-1-0")
	require.Empty(t, runSagas(t, s, epoch.Add(2*keepTasksFor)).Tasks)
}

func TestASagaHasEachPreparationOfAJobWithWeights(t *testing.T) {
	job := wire.JobStatus{ID: "a/1-1", Attempt: 1, Demand: wire.Demand{Channel: "c", Weights: []string{"5e"}}, Submitted: epoch}
	s := withOwner(t)
	record := func(state string) []Preparation {
		job.State = state
		s = runSagas(t, report(t, s, job), epoch)
		require.Equal(t, state, s.Tasks[job.ID].State)
		return s.Tasks[job.ID].Saga[1:]
	}
	prepare := func(worker string) {
		job.Worker = worker
		job.BeginStep(wire.JobStep{Name: wire.StepPrepare, Worker: worker, Preparation: job.Moves + 1})
	}
	fail := func() {
		job.EndStep(epoch, wire.JobFailed, "no room")
		job.Moves++
	}
	require.Empty(t, record(wire.JobPending))
	prepare("b")
	require.Equal(t, []Preparation{{Task: job.ID, Worker: "b", Number: 1}}, record(wire.JobPreparing))
	fail()
	record(wire.JobPending)
	prepare("c")
	job.EndStep(epoch, wire.JobCompleted, "")
	require.Equal(t, []Preparation{
		{Task: job.ID, Worker: "b", Number: 1, Outcome: "failed", Reason: "no room"},
		{Task: job.ID, Worker: "c", Number: 2, Outcome: "completed"},
	}, record(wire.JobQueued))

	job.Moves++
	for range 2 * maxSaga {
		prepare("d")
		fail()
	}
	saga := record(wire.JobPending)
	require.Len(t, saga, maxSaga-1)
	require.Equal(t, job.Moves, saga[len(saga)-1].Number)

	prepare("e")
	record(wire.JobPreparing)
	s = runSagas(t, apply(t, s, WorkerConnected{Name: "a", Life: "a/2-"}), epoch)
	require.Equal(t, wire.StepLost, s.Tasks[job.ID].Saga[maxSaga-1].Outcome, "its owner has restarted")
}
