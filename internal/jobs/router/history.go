package router

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxLog        = 256 << 10 // bytes of a job's latest lines that are kept
	maxLogged     = 64 << 20  // bytes of lines that a job may log in all
	lineOverhead  = 64
	maxEnded      = 1 << 14
	maxEndedLogs  = 32 << 20
	maxUnrecorded = 1 << 17
	maxListed     = 1000
)

// log is the latest lines of a job.
type log struct {
	lines        []wire.LogLine
	kept, logged int // bytes
}

// LineSize is what a line counts for, against every limit on logs.
func LineSize(line *wire.LogLine) int { return len(line.Text) + len(line.Step) + lineOverhead }

// add appends lines to the job's log, and returns those that it has taken.
func (j *Job) add(lines []wire.LogLine, dropped int) []wire.LogLine {
	j.DroppedLines += dropped
	if j.logged >= maxLogged {
		j.DroppedLines += len(lines)
		return nil
	}
	for i := range lines {
		line := &lines[i]
		line.Text, line.Step = wire.Clip(line.Text, wire.MaxReason), wire.Clip(line.Step, wire.MaxName)
		line.Attempt = j.Attempt
		if line.Stream != wire.Stderr {
			line.Stream = wire.Stdout
		}
		j.kept, j.logged = j.kept+LineSize(line), j.logged+LineSize(line)
	}
	j.LogLines += len(lines)
	j.lines = append(j.lines, lines...)
	for ; j.kept > maxLog; j.lines = j.lines[1:] {
		j.kept -= LineSize(&j.lines[0])
		j.lines[0] = wire.LogLine{}
	}
	return lines
}

// Logs returns the lines that are still kept, from the numbered one on.
func (j *Job) Logs(from int) []wire.LogLine {
	return j.lines[min(max(from-(j.LogLines-len(j.lines)), 0), len(j.lines)):]
}

func (r *Router) retire(j *Job) {
	r.ended = append(r.ended, j)
	r.endedLogs += j.kept + j.historySize()
	for ; len(r.ended) > maxEnded || r.endedLogs > maxEndedLogs; r.ended = r.ended[1:] {
		delete(r.jobs, r.ended[0].ID)
		r.endedLogs -= r.ended[0].kept + r.ended[0].historySize()
		r.ended[0] = nil
	}
}

// Find returns a job, or says why this worker does not know it.
func (r *Router) Find(id string) (*Job, error) {
	if j := r.jobs[id]; j != nil {
		return j, nil
	} else if strings.HasPrefix(id, r.prefix) {
		return nil, wire.Errorf(wire.NotFound, "worker %q has no job %.80q, or has forgotten it for later ones",
			r.self.name, id)
	}
	return nil, wire.Errorf(wire.NotFound, "worker %q has had no job %.80q since it started", r.self.name, id)
}

// Status describes a job, with what it waits for.
func (r *Router) Status(j *Job) wire.JobStatus {
	status := j.JobStatus
	if j.State == wire.JobQueued && j.plain {
		status.WaitsFor = wire.WaitsForConsumer
	} else if j.State == wire.JobQueued {
		status.WaitsFor = wire.WaitsForRunner
	}
	if j.queue != nil {
		status.Reason = j.queue.why.Message
	} else if !j.offered.IsZero() {
		status.Reason = "it has been offered to worker " + j.at.name
	}
	return status
}

// Latest describes the newest jobs, oldest first.
func (r *Router) Latest() []wire.JobStatus {
	all := slices.SortedFunc(maps.Values(r.jobs), byAge)
	latest := []wire.JobStatus{}
	for _, j := range all[max(len(all)-maxListed, 0):] {
		latest = append(latest, r.Status(j))
	}
	return latest
}

func byAge(a, b *Job) int { return cmp.Compare(a.number, b.number) }

// OfRun describes the jobs of a run, oldest first. With an urge, it cancels and describes those that had not ended.
func (r *Router) OfRun(run string, urge wire.Urge, reason string) []wire.JobStatus {
	var found []*Job
	for _, j := range r.jobs {
		if j.Run == run && (urge == 0 || !j.Over()) {
			found = append(found, j)
		}
	}
	slices.SortFunc(found, byAge)
	states := make([]wire.JobStatus, len(found))
	for i, j := range slices.Backward(found) { // newest first, so that none starts in the place of an older one
		if urge != 0 {
			r.Cancel(j, urge, reason)
		}
		states[i] = r.Status(j)
	}
	return states
}

// Record has the router keep each job's latest state until Recorded.
func (r *Router) Record() { r.unrecorded = make(map[string]wire.JobStatus) }

func (r *Router) remember(j *Job) {
	if _, known := r.unrecorded[j.ID]; known || r.unrecorded != nil && len(r.unrecorded) < maxUnrecorded {
		r.unrecorded[j.ID] = j.JobStatus
	}
}

// Unrecorded returns up to most of the states that have not been acknowledged.
func (r *Router) Unrecorded(most int) (states []wire.JobStatus) {
	for _, status := range r.unrecorded {
		states = append(states, status)
		if len(states) == most {
			break
		}
	}
	return states
}

// Recorded acknowledges states. A job that has moved on since stays unrecorded.
func (r *Router) Recorded(states []wire.JobStatus) {
	for _, sent := range states {
		now := r.unrecorded[sent.ID]
		if now.State == sent.State && now.Attempt == sent.Attempt && now.Requeues == sent.Requeues &&
			now.Moves == sent.Moves {
			delete(r.unrecorded, sent.ID)
		}
	}
}
