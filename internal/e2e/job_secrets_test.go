package e2e

import (
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	poolstate "github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// leak is a runner that puts its secret wherever it can, and then ends as the metadata says.
func leak(job *client.Assignment, metadata map[string]string) error {
	secret := job.Secrets["TOKEN"]
	metadata["sha256"] = sha([]byte(secret))
	_ = job.Step("log in with "+secret, 0, 0)
	job.Log("token " + secret)
	job.LogStderr("Basic " + base64.StdEncoding.EncodeToString([]byte("me:"+secret)))
	job.Log(strings.Repeat(".", 4080) + secret)
	fmt.Println("printed", secret)
	switch metadata["then"] {
	case "fail":
		return fmt.Errorf("%q is refused", secret)
	case "die":
		fmt.Fprintln(os.Stderr, "dying with", secret)
		os.Exit(7)
	}
	return nil
}

// readTree returns the contents of the plain files in a folder, by their paths.
func readTree(t *testing.T, root string) map[string]string {
	files := make(map[string]string)
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path) // it may have gone
			files[path] = strings.TrimRight(string(content), "\x00")
		}
		return nil
	}))
	return files
}

func TestASecretReachesItsRunnerAndNothingElse(t *testing.T) {
	const secret, run = "hf_Zq81LwX7vKp03TnB5yRc", "run-that-is-recorded"
	p := newPool(newHost(t), anyPort, "")
	a, far := p.join("a", "--log-level", "debug"), p.another()
	far.configure("max: 1")
	b := far.member("b", p.token(""), "--config", "worker.yaml", "--log-level", "debug")
	connectPeers(a, b)
	watcher := far.start("events --worker b --follow --json")
	seen := make(map[string]string)
	eventually(t, "the events are being followed", func() (bool, any) {
		followed := strings.Contains(watcher.stdout.String(), "accepting")
		return followed, watcher.stderr.String()
	})
	conn := a.dial("submitter")
	leaking := func(then string) client.Job {
		job := work(1, "leak", "model")
		job.Metadata["then"] = then
		job.Run, job.Secrets, job.Attempts = run, map[string]string{"TOKEN": secret}, 1
		return job
	}

	require.Equal(t, sha([]byte(secret)), complete(t, conn, leaking(""))["sha256"])
	_, err := startJob(t, conn, leaking("fail")).Wait(soon(t))
	require.ErrorContains(t, err, `"***" is refused`)
	seen["the error"] = err.Error()

	a.host.writeTensors("in", leaking("").Tensors...)
	file := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(file, []byte(secret+"\n"), 0o600))
	for _, flag := range []string{"--secret TOKEN", "--secret-file TOKEN=" + file} {
		cmd := a.host.command("job submit in --worker a --channel work --metadata do=leak -o out --run " + run + " " + flag)
		cmd.Env = append(cmd.Env, "TOKEN="+secret)
		submit := launch(t, cmd).exits(0)
		require.Contains(t, string(a.host.read("out")), sha([]byte(secret)))
		seen[flag] = submit.stdout.String() + submit.stderr.String()
	}
	// The coordinator's API passes on secrets of the largest size.
	require.NoError(t, os.WriteFile(file, []byte(secret+strings.Repeat("é", (wire.MaxSecretBytes-len(secret))/2)), 0o600))
	p.write("in", a.host.read("in"))
	p.run("job submit in --state state --channel work --metadata do=leak --wait --run " + run + " --secret-file TOKEN=" + file)
	refused := a.host.start("job submit in --worker a --channel work --secret TOKEN=" + secret).exits(2)
	refused.complains("never a value")
	seen["the refusal"] = refused.stderr.String()

	last := startJob(t, conn, leaking("die"))
	_, err = last.Wait(soon(t))
	require.ErrorIs(t, err, client.ErrLost)
	b.stderr.await(t, "after it said: dying with ***")
	watcher.stdout.await(t, "dying with ***")
	p.task(last.ID, func(t *poolstate.Task) bool { return t.Over() })

	jobs, err := client.FindJobs(soon(t), conn, client.JobFilter{Run: run})
	require.NoError(t, err)
	require.Len(t, jobs, 6)
	for _, job := range jobs {
		seen["the log of "+job.ID] = a.host.run("job logs --json " + job.ID)
		seen["the status of "+job.ID] = a.host.run("job status --json " + job.ID)
	}
	require.Regexp(t, `"text":"Basic [^"]*\*\*\*.*"step":"log in with \*\*\*".*"stream":"stderr"`, seen["the log of "+last.ID])
	for _, command := range []string{"job status --state state --json", "cluster status --state state --json"} {
		seen[command] = p.run(command)
	}
	for _, w := range []*worker{a, b} {
		seen["the status of "+w.name] = w.host.run("status --json --worker " + w.name)
		seen["the events of "+w.name] = w.host.run("events --json --worker " + w.name)
	}
	for i, process := range []*process{a.process, b.process, p.coordinator, watcher} {
		seen[fmt.Sprint("the output of process ", i)] = process.stdout.String() + process.stderr.String()
	}
	recorded := false
	for _, h := range []*host{p.host, a.host, far} {
		for path, content := range readTree(t, h.folder) {
			seen[path] = content
			recorded = recorded || strings.HasPrefix(path, p.path("state")) && strings.Contains(content, "log in with ***")
		}
	}
	require.True(t, recorded, "the search can read what etcd has stored")
	encoded := base64.StdEncoding.EncodeToString([]byte("me:" + secret))
	for where, text := range seen {
		for _, part := range []string{secret[:8], secret[8:16], secret[15:], encoded[8:16]} {
			require.False(t, strings.Contains(text, part), "%s has %s", where, part)
		}
	}
}
