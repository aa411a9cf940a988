package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// newsEvent has an agent.News. Its id is the number of lines that the job has logged.
const newsEvent = "news"

type logsInput struct {
	JobPath
	Follow bool `query:"follow" doc:"Go on until the job ends."`
	Skip   int  `query:"skip" minimum:"0" doc:"Leave out so many of the job's first lines."`
	Last   int  `header:"Last-Event-ID" minimum:"0" doc:"The same. It goes before the parameter."`
}

// Dropped names a result that has been freed.
type Dropped struct {
	Key string `json:"key"`
}

func (s *Server) addOutputRoutes() {
	addStream(s, route{
		id: "streamJobLogs", method: http.MethodGet, path: "/jobs/{owner}/{job}/logs",
		summary: "Get a job's status and the lines of its log from its owner, as they come",
	}, eventsType, openLogs)
	addStream(s, route{
		id: "getJobResult", method: http.MethodGet, path: "/jobs/{owner}/{job}/result",
		summary: "Wait for a job to end, and get its result as a safetensors file",
	}, tensorsType, openResult)
	addRoute(s, route{
		id: "dropJobResult", method: http.MethodDelete, path: "/jobs/{owner}/{job}/result",
		summary: "Free a job's result before its time is up",
	}, dropResult)
}

func openLogs(c *call, in *logsInput) (func(), error) {
	watch := agent.Watch{Job: in.id(), Skip: cmp.Or(in.Last, in.Skip), Follow: in.Follow}
	conn, reply, err := c.query(in.Owner, agent.Request{Watch: &watch})
	return func() { c.endStream(c.relayNews(conn, reply)) }, err
}

func (c *call) relayNews(conn *agent.Conn, reply *agent.Reply) (err error) {
	for reply.Answer == nil {
		if news := reply.News; news != nil {
			err = c.sendEvent(newsEvent, strconv.Itoa(news.Status.LogLines), news)
		} else {
			err = c.keepAlive()
		}
		if err := cmp.Or(err, c.flush()); err != nil {
			return err
		}
		reply, err = conn.Receive()
		if err != nil {
			return err
		}
	}
	return nil
}

// jobStatus returns a job's outcome from the log, or else asks its owner, and with follow waits for the outcome.
func (c *call) jobStatus(job *JobPath, follow bool) (status *wire.JobStatus, _ error) {
	if task := c.state.Tasks[job.id()]; task != nil && task.Over() {
		return &task.JobStatus, nil
	}
	watch := agent.Watch{Job: job.id(), Skip: math.MaxInt32, Follow: follow}
	conn, reply, err := c.query(job.Owner, agent.Request{Watch: &watch})
	status = new(wire.JobStatus)
	for err == nil && reply.News != nil {
		status = &reply.News.Status
		reply, err = conn.Await()
	}
	return status, err
}

// resultOf returns the key of a job's result, and the worker that has it.
func (c *call) resultOf(job *JobPath, follow bool) (_ *agent.Result, worker string, _ error) {
	status, err := c.jobStatus(job, follow)
	switch {
	case err != nil:
		return nil, "", err
	case status.State != wire.JobCompleted:
		return nil, "", wire.Errorf(wire.Rejected, "job %s has no result, since its state is %s",
			status.ID, strings.TrimSuffix(status.State+": "+status.Reason, ": "))
	case status.Result == "":
		return nil, "", wire.Errorf(wire.NotFound, "job %s has completed, and has left no result", status.ID)
	}
	worker, _, _ = strings.Cut(status.Result, "/")
	return &agent.Result{Key: status.Result}, worker, c.refresh()
}

func openResult(c *call, in *JobPath) (func(), error) {
	result, worker, err := c.resultOf(in, true)
	if err != nil {
		return nil, err
	}
	conn, reply, err := c.query(worker, agent.Request{Fetch: result})
	return func() {
		// If the copy fails, the body is shorter than this says, which every client takes for an error.
		c.response.Header().Set("Content-Length", strconv.FormatInt(reply.Size, 10))
		_, _ = io.CopyBuffer(c.response, conn.Result(reply.Size), make([]byte, copyStep))
	}, err
}

func dropResult(c *call, in *JobPath) (Dropped, error) {
	result, worker, err := c.resultOf(in, false)
	if err != nil {
		return Dropped{}, err
	}
	_, err = forward[struct{}](c, workerCommand{request: agent.Request{Drop: result}, choose: c.only(worker)})
	return Dropped{result.Key}, err
}

// WatchJob gives a job's news to handle, until that returns false. With follow, news come until
// the job ends, and a stream that breaks off is resumed.
func (c *Client) WatchJob(ctx context.Context, id string, follow bool, handle func(*agent.News) bool) error {
	query := url.Values{"follow": {strconv.FormatBool(follow)}}
	errEnough := errors.New("the caller has seen enough")
	for {
		err := readEvents(ctx, c, request{method: http.MethodGet, path: jobURL(id) + "/logs", query: query},
			func(event sse.Event) error {
				query.Set("skip", event.LastEventID)
				news := new(agent.News)
				if err := json.Unmarshal([]byte(event.Data), news); err != nil || handle(news) {
					return err
				}
				return errEnough
			})
		if errors.Is(err, errEnough) {
			return nil
		} else if !errors.Is(err, errBrokeOff) {
			return err
		} else if !wait.Sleep(ctx, resumeAfter) {
			return ctx.Err()
		}
	}
}

// Result waits for a job to end, and returns its result as a safetensors file, which the caller must close.
func (c *Client) Result(ctx context.Context, id string) (_ io.ReadCloser, size int64, _ error) {
	response, err := c.send(ctx, request{method: http.MethodGet, path: jobURL(id) + "/result"})
	if err != nil {
		return nil, 0, err
	}
	return response.Body, response.ContentLength, nil
}

// DropResult frees a job's result.
func (c *Client) DropResult(ctx context.Context, id string) error {
	_, err := ask[Dropped](ctx, c, request{method: http.MethodDelete, path: jobURL(id) + "/result"})
	return err
}
