package state

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// MaxTaskBatch bounds the tasks of one report or event. An event is about many,
	// so that jobs cost the log a write per batch and not per job.
	MaxTaskBatch  = 256
	maxBatchBytes = 256 << 10
	maxEndedTasks = 1 << 13
	keepTasksFor  = 24 * time.Hour
	// forgetSlack lets old tasks gather, so that one event forgets many.
	forgetSlack = time.Hour
	// maxSaga bounds the entries of a saga. The first and the latest are kept.
	maxSaga       = 8
	maxSagaReason = 256
)

// Task is the pool's record of a job. Only its owner reports on it, until that is gone.
type Task struct {
	wire.JobStatus
	// Saga has an entry once preparing has started, and another once a worker has taken the job.
	// A job with weights has one for each worker that has begun to get them.
	Saga []Preparation `json:"saga,omitempty"`
}

// Preparation is an entry of a task's saga.
type Preparation struct {
	Task     string `json:"task"`
	Instance uint64 `json:"instance,omitempty"` // of its graph at the time
	Worker   string `json:"worker,omitempty"`

	// These are for a job with weights, and come from its history.
	Number  int    `json:"number,omitempty"`
	Outcome string `json:"outcome,omitempty"` // none while the worker is getting them
	Reason  string `json:"reason,omitempty"`
}

func ownerOf(task string) string {
	owner, _, _ := strings.Cut(task, "/")
	return owner
}

// ownTasks lets an event change Tasks in place. There are too many to copy for each event of a replay.
func (s *State) ownTasks() {
	if s.Tasks == nil {
		s.Tasks = make(map[string]*Task)
	} else if !s.ownsTasks {
		s.Tasks = maps.Clone(s.Tasks)
	}
	s.ownsTasks = true
}

// TasksCreated adds tasks, in the state in which they were first reported.
type TasksCreated struct{ Tasks []wire.JobStatus }

func (e TasksCreated) apply(s *State) {
	s.ownTasks()
	for _, status := range e.Tasks {
		if s.Tasks[status.ID] == nil {
			s.Tasks[status.ID] = &Task{JobStatus: status}
		}
	}
}

// TasksUpdated replaces the status of tasks, but for those that have their outcome.
type TasksUpdated struct{ Tasks []wire.JobStatus }

func (e TasksUpdated) apply(s *State) {
	s.ownTasks()
	for _, status := range e.Tasks {
		if old := s.Tasks[status.ID]; old != nil && !old.Over() {
			s.Tasks[status.ID] = &Task{status, old.Saga}
		}
	}
}

// TasksDeleted forgets tasks.
type TasksDeleted struct{ IDs []string }

func (e TasksDeleted) apply(s *State) {
	s.ownTasks()
	for _, id := range e.IDs {
		delete(s.Tasks, id)
	}
}

// TasksPreparing starts the sagas of tasks.
type TasksPreparing struct{ Entries []Preparation }

func (e TasksPreparing) apply(s *State) { s.advanceSagas(e.Entries, 0) }

// TasksPrepared ends them, or says how far the weights of their jobs are.
type TasksPrepared struct{ Entries []Preparation }

func (e TasksPrepared) apply(s *State) { s.advanceSagas(e.Entries, 1) }

func (s *State) advanceSagas(entries []Preparation, from int) {
	s.ownTasks()
	for _, entry := range entries {
		old := s.Tasks[entry.Task]
		if old == nil || len(old.Saga) != from && !old.lacks(entry) {
			continue
		}
		superseded := func(e Preparation) bool { return e.Number > 0 && e.Number == entry.Number }
		saga := append(slices.DeleteFunc(slices.Clone(old.Saga), superseded), entry)
		if len(saga) > maxSaga {
			saga = slices.Delete(saga, 1, 2)
		}
		s.Tasks[entry.Task] = &Task{old.JobStatus, saga}
	}
}

// lacks reports whether an entry about weights is news to a saga that has started.
func (t *Task) lacks(entry Preparation) bool {
	if len(t.Saga) == 0 || entry.Number == 0 {
		return false
	}
	last := t.Saga[len(t.Saga)-1]
	return entry.Number > last.Number || entry.Number == last.Number && last.Outcome == "" && entry.Outcome != ""
}

// newPreparations returns the preparations that a task's history has, and its saga lacks.
func (t *Task) newPreparations() (entries []Preparation) {
	if len(t.Weights) == 0 || len(t.Saga) == 0 {
		return nil
	}
	for _, step := range t.History {
		entry := Preparation{
			Task: t.ID, Instance: t.Saga[0].Instance, Worker: step.Worker,
			Number: step.Preparation, Outcome: step.Outcome, Reason: wire.Clip(step.Reason, maxSagaReason),
		}
		if t.lacks(entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// Batch returns the first of the states, as many as a report may have, cut to the size that the log keeps.
func Batch(states []wire.JobStatus) (batch []wire.JobStatus) {
	size := 0
	for _, status := range states[:min(len(states), MaxTaskBatch)] {
		status.Reason = wire.Clip(status.Reason, 1024)
		if len(strings.Join(slices.Concat(append([][]string{status.Exclude}, status.Labels...)...), ",")) > 1024 {
			status.Labels, status.Exclude = nil, nil
		}
		if len(strings.Join(status.SecretNames, ",")) > 1024 {
			status.SecretNames = nil
		}
		status.Abridge()
		encoded, _ := json.Marshal(status)
		size += len(encoded)
		if size > maxBatchBytes {
			break
		}
		batch = append(batch, status)
	}
	return batch
}

// Record takes the states of a worker's own jobs. One that is sent again, or is out of date, gives no event.
func (s *State) Record(worker string, states []wire.JobStatus) (events []Event, _ error) {
	batch := Batch(states)
	if len(batch) < len(states) {
		return nil, wire.Errorf(wire.TooLarge, "a report has more tasks than the log takes at once")
	}
	var created, updated []wire.JobStatus
	for _, status := range batch {
		old := s.Tasks[status.ID]
		if ownerOf(status.ID) != worker {
			return nil, wire.Errorf(wire.Invalid, "worker %q does not own job %.80q", worker, status.ID)
		} else if old == nil {
			created = append(created, status)
		} else if !old.Over() && isLater(&status, &old.JobStatus) {
			updated = append(updated, status)
		}
	}
	if len(created) > 0 {
		events = append(events, TasksCreated{created})
	}
	if len(updated) > 0 {
		events = append(events, TasksUpdated{updated})
	}
	return events, nil
}

func isLater(a, b *wire.JobStatus) bool {
	// An outcome has no steps left.
	stepsLeft := map[string]int{wire.JobPending: 4, wire.JobPreparing: 3, wire.JobQueued: 2, wire.JobRunning: 1}
	byState := cmp.Compare(stepsLeft[b.State], stepsLeft[a.State])
	byPlacement := cmp.Or(cmp.Compare(a.Attempt, b.Attempt), cmp.Compare(a.Moves, b.Moves))
	return cmp.Or(byPlacement, cmp.Compare(a.Requeues, b.Requeues), byState) > 0
}

// orphaned reports whether a task's owner can no longer give its outcome. One that is only lost still may.
func (s *State) orphaned(t *Task, now time.Time) bool {
	w := s.Workers[ownerOf(t.ID)]
	return w == nil || w.State == Left || !strings.HasPrefix(t.ID, w.Life) ||
		w.State == Lost && now.Sub(t.Submitted) > keepTasksFor
}

// taskSagas prepares new tasks, fails those of owners that are gone, and forgets old ones.
func (s *State) taskSagas(now time.Time) (events []Event) {
	var preparing, prepared, weights []Preparation
	var failed []wire.JobStatus
	var ended []*Task
	for id, t := range s.Tasks {
		taken := t.Worker != "" && len(t.Weights) == 0
		switch news := t.newPreparations(); {
		case len(t.Saga) == 0:
			entry := Preparation{Task: id}
			if instance := s.Instances[t.Graph]; instance != nil {
				entry.Instance = instance.ID
			}
			preparing = append(preparing, entry)
			if taken { // both entries then take one write
				prepared = append(prepared, Preparation{Task: id, Instance: entry.Instance, Worker: t.Worker})
			}
		case len(news) > 0:
			weights = append(weights, news...)
		case len(t.Saga) == 1 && taken:
			prepared = append(prepared, Preparation{Task: id, Instance: t.Saga[0].Instance, Worker: t.Worker})
		case t.Over():
			ended = append(ended, t)
		case s.orphaned(t, now):
			status := t.JobStatus
			status.State, status.Code, status.Ended = wire.JobFailed, wire.Lost, now.UTC()
			status.Reason = "its owner went away before it had recorded an outcome"
			status.EndStep(status.Ended, wire.StepLost, status.Reason)
			failed = append(failed, status)
		}
	}
	byTask := func(a, b Preparation) int { return cmp.Compare(a.Task, b.Task) }
	slices.SortFunc(preparing, byTask)
	if len(preparing) > 0 {
		events = append(events, TasksPreparing{preparing[:min(len(preparing), 4*MaxTaskBatch)]})
	}
	slices.SortFunc(prepared, byTask)
	if len(prepared) > 0 {
		events = append(events, TasksPrepared{prepared[:min(len(prepared), 4*MaxTaskBatch)]})
	}
	slices.SortStableFunc(weights, byTask)
	if len(weights) > 0 {
		events = append(events, TasksPrepared{weights[:min(len(weights), MaxTaskBatch)]})
	}
	slices.SortFunc(failed, func(a, b wire.JobStatus) int { return cmp.Compare(a.ID, b.ID) })
	if len(failed) > 0 {
		events = append(events, TasksUpdated{Batch(failed)})
	}
	if ids := expired(ended, now); len(ids) > 0 {
		events = append(events, TasksDeleted{ids})
	}
	return events
}

func expired(ended []*Task, now time.Time) (ids []string) {
	overdue := func(t *Task) bool { return now.Sub(t.Ended) > keepTasksFor+forgetSlack }
	if len(ended) <= maxEndedTasks+MaxTaskBatch && !slices.ContainsFunc(ended, overdue) {
		return nil
	}
	slices.SortFunc(ended, func(a, b *Task) int { return cmp.Or(a.Ended.Compare(b.Ended), cmp.Compare(a.ID, b.ID)) })
	for i, t := range ended[:min(len(ended), 4*MaxTaskBatch)] {
		if len(ended)-i > maxEndedTasks || now.Sub(t.Ended) > keepTasksFor {
			ids = append(ids, t.ID)
		}
	}
	return ids
}

// Jobs returns the task with an id, or with none, all of them, oldest first.
func (s *State) Jobs(id string) (tasks []Task) {
	for _, t := range s.Tasks {
		if id != "" && t.ID != id {
			continue
		}
		task := *t
		if !t.Over() && !s.Workers[ownerOf(t.ID)].Connected() {
			task.Reason = "the pool has lost its owner, so this is what was last known"
		}
		tasks = append(tasks, task)
	}
	slices.SortFunc(tasks, func(a, b Task) int {
		return cmp.Or(a.Submitted.Compare(b.Submitted), cmp.Compare(a.ID, b.ID))
	})
	return tasks
}
