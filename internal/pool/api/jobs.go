package api

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// JobPath is a job's id, which takes two segments of a path.
type JobPath struct {
	Owner string `path:"owner" doc:"The part of the job's id before the slash."`
	Name  string `path:"job" doc:"The part after it."`
}

func (p *JobPath) id() string { return p.Owner + "/" + p.Name }

func (s *Server) addJobRoutes() {
	addRoute(s, route{
		id: "listJobs", method: http.MethodGet, path: "/jobs", viewers: true,
		summary: "List the pool's records of jobs, oldest first",
	}, listJobs)
	addRoute(s, route{
		id: "getJob", method: http.MethodGet, path: "/jobs/{owner}/{job}", viewers: true,
		summary: "Get the pool's record of a job",
	}, func(c *call, in *JobPath) (state.Task, error) {
		if tasks := c.state.Jobs(in.id()); len(tasks) > 0 {
			return tasks[0], nil
		}
		return state.Task{}, errNoRecord(in.id())
	})
}

type listInput struct {
	Run string `query:"run" doc:"Only the jobs of this run."`
}

func listJobs(c *call, in *listInput) ([]state.Task, error) {
	return slices.DeleteFunc(append([]state.Task{}, c.state.Jobs("")...), func(task state.Task) bool {
		return in.Run != "" && task.Run != in.Run
	}), nil
}

func errNoRecord(id string) error {
	return wire.Errorf(wire.NotFound, "the pool has no record of job %.80q", id)
}

// jobURL returns the path of a job.
func jobURL(id string) string {
	owner, name, _ := strings.Cut(id, "/")
	return "/jobs/" + segment(owner) + "/" + segment(name)
}

// Jobs returns the pool's records of jobs.
func (c *Client) Jobs(ctx context.Context) ([]state.Task, error) { return c.JobsOf(ctx, "") }

// JobsOf returns the pool's records of the jobs of a run, or if that is empty, of all.
func (c *Client) JobsOf(ctx context.Context, run string) ([]state.Task, error) {
	return ask[[]state.Task](ctx, c, request{method: http.MethodGet, path: "/jobs", query: url.Values{"run": {run}}})
}

// Job returns the pool's record of a job.
func (c *Client) Job(ctx context.Context, id string) (*state.Task, error) {
	return ask[*state.Task](ctx, c, request{method: http.MethodGet, path: jobURL(id)})
}
