package httpd

import "github.com/tensorferry/tensorferry/internal/wire"

func (out sink) jobs(s *wire.Status) {
	j := &s.Jobs
	out.gauge("jobs_active", "Jobs that the worker has accepted and not ended.", float64(j.Active))
	out.gauge("jobs_pending", "Jobs that it owns, and that no worker has.", float64(j.Pending))
	out.gauge("jobs_placed", "Jobs that it owns, and that a worker has.", float64(j.Placed))
	out.gauge("jobs_unrecorded", "Jobs whose state the pool has yet to acknowledge.", float64(j.Unrecorded))
	out.counter("job_retries_total", "Attempts that followed a lost one.", j.Retries)
	for outcome, count := range map[string]uint64{wire.JobCompleted: j.Completed, wire.JobFailed: j.Failed, wire.JobCancelled: j.Cancelled} {
		out.counter("jobs_total", "Jobs that it has owned, by outcome.", count, "outcome", outcome)
	}
	counts := map[string]float64{wire.RunnerSpare: 0, wire.RunnerRejected: 0, wire.RunnerStarting: 0, wire.RunnerDownloading: 0, wire.RunnerRunning: 0, wire.RunnerFailed: 0}
	for _, r := range s.Runners {
		counts[r.Status]++
	}
	for status, count := range counts {
		out.gauge("runners", "Runners of jobs and configured runners, by status.", count, "status", status)
	}
}
