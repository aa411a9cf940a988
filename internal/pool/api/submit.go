package api

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	defaultKeep   = 10 * time.Minute
	secretsHeader = "Tensorferry-Secrets"
	copyStep      = 256 << 10
)

type submitInput struct {
	Channel  string   `query:"channel" doc:"The channel whose runners or consumers should take the job."`
	Graph    string   `query:"graph" doc:"The graph that should, in place of a channel."`
	Labels   []string `query:"labels,explode" doc:"Each is a set of labels, with commas. The taker has one whole set."`
	Exclude  []string `query:"exclude,explode" doc:"Labels that the taker must not have."`
	Weights  []string `query:"weights,explode" doc:"The hashes of weights that its worker must get first."`
	Run      string   `query:"run" doc:"The id of a run, whose jobs are listed and cancelled together."`
	Worker   string   `query:"worker" doc:"The worker that should own it. By default the coordinator chooses."`
	Attempts int      `query:"attempts" minimum:"1" doc:"How often it may be begun: 3 times by default."`
	NoQueue  bool     `query:"no_queue" doc:"Fail if all that match are full."`
	Deadline Seconds  `query:"deadline_seconds" minimum:"0" doc:"How long the whole job may take."`
	Match    Seconds  `query:"match_seconds" minimum:"0" doc:"How long it waits for something to match."`
	Keep     Seconds  `query:"keep_seconds" exclusiveMinimum:"0" doc:"How long its result stays: 600 by default."`

	// These are no part of a receipt, even as a hash.
	Secrets     string `header:"Tensorferry-Secrets" json:"-" doc:"For its runner, encoded as a form: A=1&B=2."`
	Traceparent string `header:"traceparent" json:"-" doc:"The W3C trace that the job belongs to."`
}

// NewJob is a job that a worker owns now.
type NewJob struct {
	ID string `json:"id" doc:"The job is at /v1/jobs/ followed by this."`
}

func (s *Server) addSubmitRoute() {
	file := &huma.MediaType{Schema: &huma.Schema{Type: huma.TypeString, Format: "binary"}}
	addRoute(s, route{
		id: "submitJob", method: http.MethodPost, path: "/jobs", status: http.StatusAccepted, summary: "Submit a job",
		upload: &huma.RequestBody{
			Description: "The job's input: a safetensors file, with a Content-Length.",
			Required:    true, Content: map[string]*huma.MediaType{tensorsType: file},
		},
	}, submitJob)
}

func submitJob(c *call, in *submitInput) (NewJob, error) {
	order, err := in.order(c.request.ContentLength)
	if err != nil {
		return NewJob{}, err
	}
	var digest string // of the body, once that has been read
	submitted, err := forward[agent.Submitted](c, workerCommand{
		request: agent.Request{Submit: order},
		choose: func() ([]*state.Worker, error) {
			if in.Worker != "" {
				return c.only(in.Worker)()
			}
			return owners(c.state, order), nil
		},
		upload: func(conn *agent.Conn) (err error) {
			digest, err = c.copyInput(conn)
			if err != nil {
				return err
			}
			return conn.EndInput(digest)
		},
	})
	if err == nil && digest == "" && c.key != "" { // the log had the answer
		digest, err = c.copyInput(io.Discard)
	}
	if err == nil && digest != submitted.Digest {
		err = errKeyReused
	}
	return NewJob{submitted.ID}, err
}

// order checks what the owner will not. That checks the rest before it takes the body.
func (in *submitInput) order(size int64) (*agent.Submit, error) {
	order := &agent.Submit{
		Channel: in.Channel, Graph: in.Graph, Exclude: in.Exclude, Weights: in.Weights, Run: in.Run,
		Attempts: in.Attempts, NoWait: in.NoQueue, Traceparent: in.Traceparent, Size: size,
		Timeout: in.Deadline.Duration(), MatchWait: in.Match.Duration(), Keep: cmp.Or(in.Keep.Duration(), defaultKeep),
		Secrets: make(map[string][]byte),
	}
	for _, set := range in.Labels {
		order.Labels = append(order.Labels, strings.Split(set, ","))
	}
	secrets, err := url.ParseQuery(in.Secrets)
	for name, values := range secrets {
		order.Secrets[name] = []byte(values[0])
		if len(values) > 1 {
			err = wire.Invalid
		}
	}
	switch {
	case err != nil: // its text would quote a secret
		return nil, wire.Errorf(wire.Invalid, "the header %s must be encoded as a form, "+
			"as in A=1&B=2, and have each name once", secretsHeader)
	case (in.Channel == "") == (in.Graph == ""):
		return nil, wire.Errorf(wire.Invalid, "a job needs either a channel or a graph")
	case size < 0:
		return nil, huma.NewError(http.StatusLengthRequired, "a job's body needs a Content-Length")
	}
	_, err = wire.ParseTraceparent(in.Traceparent)
	return order, err
}

// copyInput streams the body. For a command with a key, it returns a digest by which a repeat is compared.
func (c *call) copyInput(to io.Writer) (digest string, _ error) {
	sum := sha256.New()
	if c.key != "" {
		to = io.MultiWriter(to, sum)
	}
	if _, err := io.CopyBuffer(to, c.request.Body, make([]byte, copyStep)); errors.Is(err, wire.Lost) {
		return "", err
	} else if err != nil {
		return "", wire.Errorf(wire.Invalid, "the job's body broke off: %v", err)
	} else if c.key == "" {
		return "", nil
	}
	return c.digest("input", sum.Sum(nil)), nil
}

// owners lists the available workers. Those whose arena holds the input come first, and among them
// those that may run the job themselves. The rest go by name, so that few workers own jobs.
func owners(pool *state.State, order *agent.Submit) []*state.Worker {
	serves := func(r state.Runner) bool { return r.Channel == order.Channel && r.Graph == order.Graph }
	rank := func(w *state.Worker) (rank int) {
		if profile := pool.Profiles[w.Name]; profile == nil || profile.ArenaBytes < order.Size {
			rank += 2
		}
		if !slices.ContainsFunc(pool.Runners[w.Name], serves) {
			rank++
		}
		return rank
	}
	workers := available(pool)
	slices.SortStableFunc(workers, func(a, b *state.Worker) int { return cmp.Compare(rank(a), rank(b)) })
	return workers
}

func available(pool *state.State) []*state.Worker {
	return slices.DeleteFunc(sorted(pool.Workers), func(w *state.Worker) bool { return w.State != state.Available })
}

// SubmitJob submits a detached job, through an owner unless that is empty, and returns its id.
// It calls progress whenever it has sent more of the input.
func (c *Client) SubmitJob(ctx context.Context, owner string, job *client.Job, progress func()) (string, error) {
	var size agent.Counter
	if err := tensor.WriteSafetensors(&size, job.Tensors, job.Metadata); err != nil {
		return "", err
	}
	query := url.Values{
		"channel": {job.Channel}, "graph": {job.Graph}, "exclude": job.Exclude, "weights": job.Weights,
		"run": {job.Run}, "worker": {owner}, "no_queue": {strconv.FormatBool(job.NoWait)},
		"deadline_seconds": {formatSeconds(job.Timeout)}, "match_seconds": {formatSeconds(job.Patience)},
		"keep_seconds": {formatSeconds(job.Keep)},
	}
	if job.Attempts > 0 {
		query.Set("attempts", strconv.Itoa(job.Attempts))
	}
	for _, set := range job.Labels {
		query.Add("labels", strings.Join(set, ","))
	}
	secrets := make(url.Values)
	for name, value := range job.Secrets {
		secrets.Set(name, value)
	}
	header := http.Header{
		"Expect": {"100-continue"}, secretsHeader: {secrets.Encode()}, "Traceparent": {job.Traceparent},
	}
	input := &inputWriter{job: job, progress: progress}
	made, err := ask[NewJob](ctx, c, request{
		method: http.MethodPost, path: "/jobs", query: query, header: header,
		body: &body{tensorsType, int64(size), input.open},
	})
	return made.ID, cmp.Or(input.close(), err)
}
