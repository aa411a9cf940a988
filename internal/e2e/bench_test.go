package e2e

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/native/fake"
)

// benchHost runs the commands that start processes of their own. They take the
// machine's cores and much memory, so they run alone and without the race detector.
type benchHost struct {
	*host
	temp string
}

func newBenchHost(t *testing.T) *benchHost {
	path, err := plainBinary()
	require.NoError(t, err)
	return &benchHost{&host{t: t, binary: path, dir: t.TempDir(), folder: t.TempDir()}, t.TempDir()}
}

func (h *benchHost) start(line string, env ...string) *process {
	cmd := h.command(line)
	cmd.Env = append(append(cmd.Env, env...), "TMPDIR="+h.temp)
	return launch(h.t, cmd)
}

// processes returns the command lines of the command and all that it started.
func (h *benchHost) processes() (lines []string) {
	folders, _ := filepath.Glob("/proc/[0-9]*")
	for _, folder := range folders {
		if cwd, _ := os.Readlink(folder + "/cwd"); cwd == h.folder {
			line, _ := os.ReadFile(folder + "/cmdline")
			lines = append(lines, string(bytes.ReplaceAll(line, []byte{0}, []byte{' '})))
		}
	}
	return lines
}

func (h *benchHost) requireNoTrace() {
	h.t.Helper()
	require.Empty(h.t, h.processes())
	require.Empty(h.t, list(h.t, h.temp))
	require.Empty(h.t, list(h.t, h.dir))
}

func TestDemoVerifiesAndLeavesNothing(t *testing.T) {
	h := newBenchHost(t)
	story := h.start("demo --device cpu").exitsWithin(4*waitLimit, 0).stdout.String()
	assert.Equal(t, 5, strings.Count(story, "checksums verified"), story)
	assert.Contains(t, story, "0 tensors and 0 used bytes")
	h.requireNoTrace()
}

func TestInterruptedDemoLeavesNothing(t *testing.T) {
	for _, child := range []string{"--name b", "role consumer"} {
		h := newBenchHost(t)
		p := h.start("demo --device cpu")
		eventually(t, "the demo has started "+child, func() (bool, any) {
			lines := h.processes()
			return strings.Contains(strings.Join(lines, "\n"), child), lines
		})
		p.signal(syscall.SIGINT)
		p.exits(1).complains("interrupted")
		h.requireNoTrace()
	}
}

func TestBenchReportsEveryField(t *testing.T) {
	h := newBenchHost(t)
	h.write("model.safetensors", numberedFile(t, 1, 100, 0, 5000))
	p := h.start("bench --device cpu --quick --json --control --remote --pool 200 --svg plot.svg --workload 4xBF16[8,16] --workload model.safetensors")
	var report struct {
		Machine         map[string]any
		Results, Checks []map[string]any
		Pool            map[string]float64
	}
	require.NoError(t, json.Unmarshal([]byte(p.exitsWithin(4*waitLimit, 0).stdout.String()), &report))
	assert.Equal(t, "cpu", report.Machine["device"])
	var runs [][3]any
	for _, result := range report.Results {
		runs = append(runs, [3]any{result["workload"], result["path"], result["bytes"]})
		for _, field := range []string{"gbps", "passes_per_s", "p50_us", "p99_us", "ceiling_gbps", "ratio"} {
			require.Contains(t, result, field)
			assert.Positive(t, result[field], "%s of %v", field, result)
		}
		assert.InEpsilon(t, result["gbps"].(float64)/result["ceiling_gbps"].(float64), result["ratio"], 1e-9)
	}
	var want [][3]any
	for _, path := range []string{"stage", "e2e", "peer", "remote", "link"} {
		want = append(want, [3]any{"4xBF16[8,16]", path, 1024.0}, [3]any{"model.safetensors", path, 5100.0})
	}
	assert.ElementsMatch(t, want, runs)
	assert.Len(t, report.Checks, 12)
	assert.EqualValues(t, 200, report.Pool["workers"])
	assert.Positive(t, report.Pool["seconds"])

	var plot struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(h.read("plot.svg"), &plot))
	assert.Subset(t, plot.Texts, []string{"ceiling", "stage", "e2e", "peer", "plain copy, 1 thread"})
	assert.Equal(t, []string{"model.safetensors", "plot.svg"}, list(t, h.folder))
	h.requireNoTrace()
}

func TestWrongUsageOfBenchExitsWithTwo(t *testing.T) {
	h := newBenchHost(t)
	for line, complaint := range map[string]string{
		"bench decode":                              "unknown command",
		"bench --workload decoed --svg plot.svg":    `"decoed"`,
		"bench --workload 2xF33[4]":                 "F33",
		"bench --workload token --device tpu":       "cuda:N",
		"bench --workload token --copy-path pigeon": `"pigeon"`,
		"bench --remote --transport pigeon":         `"pigeon"`,
		"bench --transport tls":                     "--remote",
		"demo --device tpu":                         "cuda:N",
		"worker --name a --copy-path pigeon":        `"pigeon"`,
	} {
		p := h.start(line).exits(2)
		p.complains(complaint, "--help")
		assert.Empty(t, p.stdout.String(), line)
	}
	assert.Empty(t, list(t, h.folder))
	h.requireNoTrace()
}

func TestBenchRefusesControlOnAGPU(t *testing.T) {
	h := newBenchHost(t)
	h.start("bench --device cuda:0 --workload token --control", fake.Env(t, fake.Options{})...).exits(2).complains("--device cpu")
	h.requireNoTrace()
}

func TestWorkerTakesItsCopyPath(t *testing.T) {
	h := newHost(t)
	for _, path := range []string{"loop", "batch"} {
		cmd := h.command("worker --device cuda:0 --arena 8MiB --name " + path + " --copy-path " + path)
		cmd.Env = append(cmd.Env, fake.Env(t, fake.Options{})...)
		w := &worker{process: launch(t, cmd), host: h, name: path}
		assert.Contains(t, w.status().Device.CopyPath, path)
	}
}

func TestWorkerStopsAtEOFOnlyIfAsked(t *testing.T) {
	h := newHost(t)
	cmd := h.command("worker --device cpu --arena 8MiB --name a --until-eof")
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	a, b := &worker{process: launch(t, cmd), host: h, name: "a"}, h.worker("b") // whose input is empty
	a.status()
	_, err = stdin.Write([]byte("anything\n"))
	require.NoError(t, err)
	a.keepsRunning()
	require.NoError(t, stdin.Close())
	a.exits(0)
	b.status()
}
