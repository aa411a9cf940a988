package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// Cancellation says how jobs are cancelled.
type Cancellation struct {
	Force  bool   `query:"force" doc:"End a running job at once, and not after its current step."`
	Reason string `query:"reason" doc:"What each job's status gives as the reason."`
}

type cancelJobInput struct {
	JobPath
	Cancellation
}

type cancelRunInput struct {
	Run    string `path:"run" doc:"The run's id."`
	Worker string `query:"worker" doc:"Only the jobs that this worker owns."`
	Cancellation
}

func (s *Server) addCancelRoutes() {
	addRoute(s, route{
		id: "cancelJob", method: http.MethodPost, path: "/jobs/{owner}/{job}/cancel", summary: "Cancel a job",
	}, cancelJob)
	addRoute(s, route{
		id: "cancelRun", method: http.MethodPost, path: "/runs/{run}/cancel", summary: "Cancel the jobs of a run",
	}, cancelRun)
}

func cancelJob(c *call, in *cancelJobInput) (agent.Cancelled, error) {
	if task := c.state.Tasks[in.id()]; task != nil && task.Over() { // its owner may be gone
		return agent.Cancelled{Jobs: []string{task.ID}}, nil
	}
	cancel := &agent.Cancel{Job: in.id(), Force: in.Force, Reason: in.Reason}
	return forward[agent.Cancelled](c, workerCommand{request: agent.Request{Cancel: cancel}, choose: c.only(in.Owner)})
}

func cancelRun(c *call, in *cancelRunInput) (agent.Cancelled, error) {
	cancel := &agent.Cancel{Run: in.Run, Owner: in.Worker, Force: in.Force, Reason: in.Reason}
	choose := func() ([]*state.Worker, error) {
		if in.Worker != "" {
			return c.only(in.Worker)()
		}
		return available(c.state), nil
	}
	return forward[agent.Cancelled](c, workerCommand{request: agent.Request{Cancel: cancel}, choose: choose})
}

// CancelJobs cancels a job or a run, and returns the ids of the jobs that it was about.
func (c *Client) CancelJobs(ctx context.Context, filter client.JobFilter, how client.Cancellation) ([]string, error) {
	r := request{
		method: http.MethodPost, path: jobURL(filter.ID) + "/cancel",
		query: url.Values{"force": {strconv.FormatBool(how.Force)}, "reason": {how.Reason}},
	}
	if filter.Run != "" {
		r.path = "/runs/" + segment(filter.Run) + "/cancel"
		r.query.Set("worker", filter.Worker)
	}
	cancelled, err := ask[agent.Cancelled](ctx, c, r)
	return cancelled.Jobs, err
}
