package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type drainInput struct {
	Worker  string  `path:"worker" doc:"The worker's name."`
	Timeout Seconds `query:"timeout_seconds" minimum:"0" doc:"The default is the worker's drain-timeout."`
}

type reloadInput struct {
	Worker  string  `path:"worker" doc:"The worker's name."`
	Drain   bool    `query:"drain" doc:"Hold new passes back, and let those in flight end first."`
	Timeout Seconds `query:"timeout_seconds" minimum:"0" doc:"The default is the worker's drain-timeout."`
}

func (s *Server) addWorkerRoutes() {
	addRoute(s, route{
		id: "drainWorker", method: http.MethodPost, path: "/workers/{worker}/drain",
		summary: "Have a worker refuse new passes, deliver those that it has, and exit",
	}, func(c *call, in *drainInput) (wire.DrainReport, error) {
		request := agent.Request{Drain: &agent.Drain{Timeout: in.Timeout.Duration()}}
		return forward[wire.DrainReport](c, workerCommand{request: request, choose: c.only(in.Worker)})
	})
	addRoute(s, route{
		id: "reloadWorker", method: http.MethodPost, path: "/workers/{worker}/reload",
		summary: "Have a worker read its configuration again",
	}, func(c *call, in *reloadInput) (wire.ReloadReport, error) {
		request := agent.Request{Reload: &agent.Reload{Drain: in.Drain, Timeout: in.Timeout.Duration()}}
		return forward[wire.ReloadReport](c, workerCommand{request: request, choose: c.only(in.Worker)})
	})
}

// Drain drains a worker, which then exits. With a zero timeout, the worker's own applies.
func (c *Client) Drain(ctx context.Context, worker string, timeout time.Duration) (*wire.DrainReport, error) {
	query := url.Values{"timeout_seconds": {formatSeconds(timeout)}}
	return ask[*wire.DrainReport](ctx, c,
		request{method: http.MethodPost, path: "/workers/" + segment(worker) + "/drain", query: query})
}

// Reload has a worker read its configuration again.
func (c *Client) Reload(
	ctx context.Context, worker string, drain bool, timeout time.Duration,
) (*wire.ReloadReport, error) {
	query := url.Values{"drain": {strconv.FormatBool(drain)}, "timeout_seconds": {formatSeconds(timeout)}}
	return ask[*wire.ReloadReport](ctx, c,
		request{method: http.MethodPost, path: "/workers/" + segment(worker) + "/reload", query: query})
}
