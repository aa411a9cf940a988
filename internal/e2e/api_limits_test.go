package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
)

func TestARequestForNoRouteGetsAProblem(t *testing.T) {
	operator := newPool(newHost(t), anyPort, withAPI).as("operator")
	type problem struct{ Detail string }
	require.Contains(t, fromJSON[problem](t, operator.call(404, "GET /workers", nil)).Detail, "/v1/openapi.json")
	require.Contains(t, fromJSON[problem](t, operator.call(405, "PUT /v1/settings", nil)).Detail, "PATCH")
	require.Equal(t, "GET, HEAD, PATCH", operator.open("PUT /v1/settings", nil).Header.Get("Allow"))
	require.NotContains(t, operator.call(404, "GET /"+operator.token, nil), operator.token)
}

func TestAViewerCannotUseUpACoordinatorsConnections(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	viewer := p.as("viewer")
	var stream *http.Response
	for range 128 {
		var err error
		stream, err = viewer.http.Do(viewer.request("GET /v1/events", nil).WithContext(t.Context()))
		require.NoError(t, err)
		require.Equal(t, http.StatusOK, stream.StatusCode)
	}
	require.Contains(t, viewer.call(429, "GET /v1/state", nil), "128 connections")
	p.as("viewer").call(200, "GET /v1/state", nil)

	require.NoError(t, stream.Body.Close())
	eventually(t, "a closed connection leaves room", func() (bool, any) {
		status := viewer.open("GET /v1/state", nil).StatusCode
		return status == http.StatusOK, status
	})
}

func TestARepeatGetsAnAnswerThatIsTooLargeForTheLog(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	a := p.join(strings.Repeat("a", 32))
	operator := p.as("operator")
	submitter := a.dial("submitter")
	for range 400 {
		run, err := submitter.SubmitJob(soon(t), client.Job{Channel: "work", Run: "r", Keep: 1 << 40, Patience: 1 << 40})
		require.NoError(t, err)
		run.Close()
	}
	first := operator.call(200, "POST /v1/runs/r/cancel", nil, keyHeader, "cancel")
	require.Greater(t, len(first), 16*kib)
	repeat := operator.call(200, "POST /v1/runs/r/cancel", nil, keyHeader, "cancel")
	require.Len(t, fromJSON[agent.Cancelled](t, repeat).Jobs, 400)
	require.Equal(t, first, repeat)
}

func TestTheLogKeepsLittleOfALongPath(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	p.join("a")
	operator := p.as("operator")
	cancel := func(end int) string {
		return fmt.Sprint("POST /v1/jobs/a/", strings.Repeat("x", 50*kib), end, "/cancel")
	}
	require.NotEqual(t, http.StatusOK, operator.open(cancel(1), nil, keyHeader, "k").StatusCode)
	require.Less(t, len(operator.call(200, "GET /v1/events?after=0&once=true", nil)), 25*kib)
	require.Contains(t, operator.call(422, cancel(2), nil, keyHeader, "k"), "another request")
}

func TestAWorkerThatIsDownIsNotCalledTooOld(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	p.join("a").kill()
	problem := p.as("operator").call(503, "POST /v1/workers/a/reload", nil)
	require.Contains(t, problem, "cannot reach worker")
	require.NotContains(t, problem, "too old")
}
