package e2e

import (
	"crypto/ed25519"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

// routes lists what the running server describes, each as "METHOD PATH" with its parameters filled in.
func (c *caller) routes() (routes []string) {
	description := fromJSON[struct{ Paths map[string]map[string]any }](c.t, c.call(200, "GET /v1/openapi.json", nil))
	for path, methods := range description.Paths {
		for method := range methods {
			routes = append(routes, strings.ToUpper(method)+" "+regexp.MustCompile(`\{\w+\}`).ReplaceAllString(path, "x"))
		}
	}
	require.Subset(c.t, routes, []string{"GET /v1/state", "POST /v1/jobs", "DELETE /v1/tokens/x"})
	return routes
}

func idOf(t *testing.T, token string) string {
	parsed, err := state.ParseToken(token)
	require.NoError(t, err)
	_, id := state.Hash(parsed.Secret)
	return id
}

func TestEveryRouteRefusesAllButItsRoles(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	operator, viewer, worker, revoked := p.as("operator"), p.as("viewer"), p.as("worker"), p.as("operator")
	p.run("token revoke --state state " + revoked.token)
	expired := p.caller(p.token("--role operator --ttl 1ns"))
	foreign := p.caller(newPool(p.another(), anyPort, "").token("--role operator"))
	secret := []string{"GET /v1/tokens", "GET /v1/jobs/x/x/logs", "GET /v1/jobs/x/x/result"}
	before := p.status().Index

	for _, route := range operator.routes() {
		require.Contains(t, p.caller("").call(401, route, nil), "has no token")
		require.Contains(t, p.caller("tf1.abc").call(401, route, nil), "damaged")
		require.Contains(t, foreign.call(401, route, nil), "not one of this pool's")
		require.Contains(t, revoked.call(401, route, nil), "has been revoked")
		require.Contains(t, expired.call(401, route, nil), "expired")
		require.Contains(t, worker.call(403, route, nil), "only admits workers")
		if !strings.HasPrefix(route, "GET ") || slices.Contains(secret, route) {
			require.Contains(t, viewer.call(403, route, nil), "needs an operator's")
		} else {
			require.Contains(t, []int{200, 404}, viewer.open(route, nil).StatusCode, route)
		}
		require.NotContains(t, []int{401, 403}, operator.open(route, nil).StatusCode, route)
	}
	unknown := p.caller("").open("GET /elsewhere", nil)
	require.Equal(t, http.StatusUnauthorized, unknown.StatusCode)
	require.Contains(t, unknown.Header.Get("WWW-Authenticate"), "Bearer")
	require.Equal(t, before, p.status().Index, "nothing that was refused is in the log")

	for _, holder := range []*caller{operator, viewer} {
		p.another().member("a", holder.token).exits(1).complains("is not for workers")
	}
	require.Empty(t, p.status().Workers)
}

func TestEndingATokenEndsItsStreamsAndNoOthers(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	p.join("a").jobRunner("work 1")
	operator, viewer, staying := p.as("operator"), p.as("viewer"), p.as("viewer")
	input, _ := jobFile(t, 1, kib, "block")
	job := "/v1/jobs/" + fromJSON[madeByAPI](t, operator.call(202, "POST /v1/jobs?channel=work", input)).ID
	log, other, news := viewer.events("/v1/events"), staying.events("/v1/events"), operator.events(job+"/logs?follow=true")
	requireEnd := func(next func() (sse.Event, bool), why string) {
		var last sse.Event
		for event, more := next(); more; event, more = next() {
			require.NotContains(t, event.Data, "Revoked", "it has heard of the pool after its end")
			last = event
		}
		require.Equal(t, "error", last.Type)
		require.Contains(t, last.Data, why)
	}

	operator.call(200, "DELETE /v1/tokens/"+idOf(t, viewer.token), nil)
	requireEnd(log, "has been revoked")
	operator.call(200, "DELETE /v1/tokens/"+idOf(t, operator.token), nil)
	requireEnd(news, "has been revoked")
	for event, more := other(); !strings.Contains(event.Data, `{"ID":"`+idOf(t, operator.token)); event, more = other() {
		require.True(t, more)
	}

	// On a slow machine it expires before its stream is open, and is then refused for that.
	brief := p.caller(p.token("--role viewer --ttl 1s")).open("GET /v1/events", nil)
	text, _ := io.ReadAll(brief.Body)
	require.Contains(t, string(text), "expired at")
}

func TestTheAPIIsOffUnlessAskedFor(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	require.NotContains(t, p.coordinator.stderr.String(), "API")
	require.NotContains(t, list(t, p.path("state")), "api-ca.pem")
	p.start("coordinator --state s --listen " + anyPort + " --api-cert c --api-key k").exits(2).complains("need --api")
}

func TestACommandSendsItsTokenOnlyToItsPoolOrATrustedCertificate(t *testing.T) {
	h := newHost(t)
	cert, key := h.writeCertificate()
	site := newPool(h, anyPort, withAPI+" --api-cert "+cert+" --api-key "+key)
	own := newPool(h.another(), anyPort, withAPI)
	h.write("token", []byte(site.token("--role viewer")))
	status := "cluster status --token-file token --pool "

	h.start(status + own.url()).exits(1).complains("neither the key of the token's pool")
	h.start(status + site.url()).exits(1).complains("neither the key of the token's pool")
	h.start(status + "http://127.0.0.1:1").exits(2).complains("https://HOST:PORT")
	h.start("cluster status --pool " + site.url()).exits(2).complains("needs a token")
	for range 2 {
		cmd := h.command("cluster status --pool " + site.url())
		cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+cert, "TENSORFERRY_TOKEN="+string(h.read("token")))
		require.Contains(t, launch(t, cmd).exits(0).stdout.String(), site.address)
		h.writeCertificate() // a renewal needs no restart
	}
}

func TestRevokingATokenCutsOffACallerThatDoesNotRead(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	a := p.join("a", "--arena", "128MiB")
	a.jobRunner("work 1")
	operator := p.as("operator")
	input, _ := jobFile(t, 1, 32*mib, "") // more than the sockets hold
	id := fromJSON[madeByAPI](t, operator.call(202, "POST /v1/jobs?channel=work", input)).ID
	result := operator.open("GET /v1/jobs/"+id+"/result", nil)
	require.Equal(t, http.StatusOK, result.StatusCode)
	a.host.run("drop " + fromJSON[state.Task](t, operator.awaitOutcome(id)).Result)
	p.run("token revoke --state state " + operator.token)
	revoked := time.Now()
	awaitEmpty(a)
	require.Less(t, time.Since(revoked), 20*time.Second, "it was the limit of 30 s on a stall that ended it")
	_, err := io.Copy(io.Discard, result.Body)
	require.Error(t, err, "a result that is cut short does not pass for a whole one")
}

func (c *caller) awaitOutcome(id string) (record string) {
	eventually(c.t, "the pool has the outcome", func() (bool, any) {
		record = c.call(200, "GET /v1/jobs/"+id, nil)
		return fromJSON[*state.Task](c.t, record).Over(), record
	})
	return record
}

func TestACoordinatorThatCouldMissARevocationServesNoToken(t *testing.T) {
	h := plainHost(t)
	etcd, flags := h.startEtcd()
	viewer := newPool(h, anyPort, withAPI+" "+flags).as("viewer")
	stream := viewer.open("GET /v1/events", nil)
	etcd.pause()
	text, _ := io.ReadAll(stream.Body)
	require.Contains(t, string(text), "has lost etcd")
	require.Contains(t, viewer.call(503, "GET /v1/state", nil), "has lost etcd")
}

func TestAWorkerTakesCommandsOnlyFromACoordinator(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, c := p.join("a"), p.join("c")
	a.await("knows c", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	for _, key := range []ed25519.PrivateKey{c.credential().Key, trust.NewKey()} {
		require.Empty(t, answerTo(t, secure(t, key, a.status().Pool.Address, members.AgentProtocol), agent.Request{}))
	}
	require.Equal(t, "a: changed nothing\n", p.run("reload --worker a --state state"))
}

func TestARunnerInheritsNoTokenOfTheAPI(t *testing.T) {
	h := newHost(t)
	h.write("worker.yaml", []byte(`runners: [{name: r, channel: work, min: 1, command: "echo token=$TENSORFERRY_TOKEN."}]`))
	w := h.startWith([]string{"TENSORFERRY_TOKEN=private"}, "worker --device cpu --arena 8MiB --name a --config worker.yaml")
	w.stderr.await(t, "token=.")
	require.NotContains(t, w.stderr.String(), "TENSORFERRY_TOKEN", "it is not taken for a mistyped setting")
}
