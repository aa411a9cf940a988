package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestEveryCommandThatTakesAStateFolderTakesAPool(t *testing.T) {
	t.Parallel()
	record, err := os.ReadFile("../../api/commands.txt")
	require.NoError(t, err)
	found := regexp.MustCompile(`(?m)^(.*) --state:`).FindAllStringSubmatch(string(record), -1)
	require.Greater(t, len(found), 10)
	for _, match := range found {
		if !regexp.MustCompile(`(coordinator|worker|up|start|doctor)$`).MatchString(match[1]) { // theirs is their own
			require.Contains(t, string(record), "\n"+match[1]+" --pool:")
		}
	}
}

func TestAPoolIsRunFromAnotherHost(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	h, pool := p.as("operator").remoteHost()
	token := strings.TrimSpace(h.run("token create --uses 2" + pool))
	a, b := p.another().member("a", token, "--label", "fast"), p.another().member("b", token)
	p.awaitWorkers("a=available", "b=available")
	require.Regexp(t, idOf(t, token)+` +worker +2 of 2 .* a, b`, h.run("token list"+pool))
	require.Regexp(t, `b +available`, h.run("cluster status"+pool))
	require.Contains(t, h.run("cluster config set max-jobs=7"+pool), "version 1")
	require.Regexp(t, `max-jobs +7`, h.run("cluster config show"+pool))

	h.writeVersion(1, "[{nodes: p, labels: fast}]", "p")
	h.writeVersion(2, "[{nodes: p, workers: b}]", "p")
	require.Regexp(t, `\ba\b`, h.run("graph plan v1"+pool))
	a.stamp(nil, "p")
	require.Contains(t, h.run("graph deploy v1 --wait"+pool), "which is ready")
	require.EqualValues(t, 1, a.stamps("")())
	require.Contains(t, h.run("graph list"+pool), ": ready, on a\n")
	require.Empty(t, p.status().Instances[0].Takers)
	h.start("graph deploy v2" + pool).exits(1).complains("replace it")
	b.stamp(nil, "p")
	h.run("graph deploy v2 --replace --wait" + pool)
	require.EqualValues(t, 2, b.stamps("")())
	name := p.status().Instances[0].Name
	require.Equal(t, "removed "+name+"\n", h.run("graph remove "+name+pool))
	b.await("has lost the graph", func(s *client.Status) bool { return len(s.Graphs) == 0 })

	require.Equal(t, "a: changed nothing\nb: changed nothing\n", h.run("reload --all"+pool))
	h.start("drain" + pool).exits(2).complains("one of a, b")
	h.start("drain --worker c" + pool).exits(1).complains(`no worker "c"`)
	require.Contains(t, h.run("drain --worker a"+pool), "a: drained in")
	a.exits(0)
	log := h.run("cluster events" + pool)
	require.Regexp(t, `CommandAccepted by token \w+: .*POST /v1/workers/a/drain`, log)
	parsed, err := state.ParseToken(token)
	require.NoError(t, err)
	hash, _ := state.Hash(parsed.Secret)
	require.NotContains(t, log, base64.StdEncoding.EncodeToString(hash))

	h.run("token revoke " + token + pool)
	b.exits(1)
	viewer, asViewer := p.as("viewer").remoteHost()
	require.Contains(t, viewer.run("graph list"+asViewer), "no graph")
	viewer.start("token create" + asViewer).exits(1).complains("needs an operator's")
}

func TestJobsAreRunFromAnotherHost(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	a, b := p.join("a"), p.join("b")
	b.jobRunner("work 4 big")
	a.await("knows b", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	h, pool := p.as("operator").remoteHost()
	input, result := jobFile(t, 1, 900*kib, "talk")
	h.write("in", input)

	for _, output := range []string{"out.safetensors --worker a", "out.npz"} {
		done := h.start("job submit in --channel work --label big -o " + output + pool).exits(0)
		require.Equal(t, 1000, strings.Count(done.stderr.String(), "línea"))
		h.requireTensors(strings.Fields(output)[0], result)
		id := strings.TrimSpace(done.stdout.String())
		require.Equal(t, 1000, strings.Count(h.run("job logs "+id+pool), "línea"))
	}
	awaitEmpty(a, b)
	h.start("job submit in --channel work --metadata do=fail --wait" + pool).exits(1).complains("as asked")

	submit := func(flags string) string {
		return strings.TrimSpace(h.run("job submit in --channel work --metadata do=step " + flags + pool))
	}
	alone, first, second := submit(""), submit("--run r/1 --worker a"), submit("--run r/1 --worker b")
	require.Len(t, fromJSON[[]state.Task](t, h.run("job status --run r/1 --json"+pool)), 2)
	following := h.start("job logs --follow " + alone + pool)
	following.stdout.await(t, "stepping")
	require.ElementsMatch(t, []string{first + " cancelled", second + " cancelled", ""},
		strings.Split(h.run("job cancel --run r/1 --reason enough"+pool), "\n"))
	require.Contains(t, h.run("job status "+first+pool), "enough")
	h.start("job cancel --run r/2" + pool).exits(1).complains("no job of run")
	require.Equal(t, alone+" cancelled\n", h.run("job cancel "+alone+pool))
	require.Equal(t, "stepping\ncleaning up\n", following.exits(0).stdout.String())

	interrupted := h.start("job submit in --channel work --metadata do=step --wait" + pool)
	interrupted.stderr.await(t, "stepping")
	interrupted.signal(syscall.SIGINT)
	interrupted.exits(1).complains("asked to stop")
	awaitEmpty(a, b)
}

func TestAJobsOptionsReachItsRunnerAndNothingPrivateReachesTheLog(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	a := p.join("a")
	got := make(chan string, 1)
	go func(c *client.Client) {
		_ = c.ServeJobs(t.Context(), client.JobRunner{Channel: "work", Handle: func(_ context.Context, job *client.Assignment) error {
			got <- fmt.Sprint(job.Run, " ", job.Weights, " ", job.Secrets, " ", job.Input.Traceparent()[:35])
			job.SetResult(job.Input.Tensors(), nil)
			return nil
		}})
	}(a.dial("runner"))
	a.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
	operator := p.as("operator")
	h, pool := operator.remoteHost()
	const private, secret, key = "bytes-of-a-private-tensor-", "a secret&=é", "the-idempotency-key"
	var file bytes.Buffer
	data := []byte(strings.Repeat(private, 30))
	require.NoError(t, tensor.WriteSafetensors(&file, []tensor.Tensor{{Name: "x", DType: tensor.U8, Shape: []int64{int64(len(data))}, Data: data}}, nil))
	h.write("in", file.Bytes())
	a.host.write("weights", file.Bytes())
	weights := strings.Fields(a.host.run("put weights --worker a --cache"))[0]

	const trace = "00-0af7651916cd43dd8448eb211c80319c"
	cmd := h.command("job submit in --channel work -o out --run r --secret HUB --weights " + weights + " --traceparent " + trace + "-b7ad6b7169203331-01" + pool)
	cmd.Env = append(cmd.Env, "HUB="+secret)
	launch(t, cmd).exits(0)
	require.Equal(t, fmt.Sprintf("r [%s] map[HUB:%s] %s", weights, secret, trace), <-got)
	token := fromJSON[madeByAPI](t, operator.call(201, "POST /v1/tokens", []byte("{}"), "Idempotency-Key", key)).Token
	p.await("has the outcome", func(poolStatus) bool { return strings.Contains(p.run("job status --state state"), "completed") })

	stored := operator.call(200, "GET /v1/events?after=0&once=true", nil) + p.coordinator.stderr.String() + a.stderr.String()
	p.coordinator.kill()
	require.NoError(t, filepath.WalkDir(p.path("state/etcd"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			stored += string(bytes.TrimRight(content, "\x00"))
		}
		return err
	}))
	require.Greater(t, strings.Count(stored, "POST /v1/jobs"), 1, "both the stream and etcd's files have been read")
	hidden := []string{private, "a secret", "a+secret", key, base64.StdEncoding.EncodeToString([]byte(secret))}
	for _, text := range []string{token, operator.token} {
		parsed, err := state.ParseToken(text)
		require.NoError(t, err)
		hidden = append(hidden, text[:40], string(parsed.Secret), base64.StdEncoding.EncodeToString(parsed.Secret))
	}
	for _, text := range hidden {
		require.False(t, strings.Contains(stored, text), "%q is stored", text)
	}
}
