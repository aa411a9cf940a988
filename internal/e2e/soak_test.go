package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bench/soak"
	"github.com/tensorferry/tensorferry/client"
)

// soakWaitLimit is longer than the soak's own, so that one that finds a leak gets to say so.
const soakWaitLimit = 5 * waitLimit

// newSoakHost has the command with its checks, which overwrite memory that is freed.
func newSoakHost(t *testing.T) *benchHost {
	return &benchHost{newHost(t), t.TempDir()}
}

func (h *benchHost) startSoak(flags string) *process {
	// The host's settings must not reach the soak's workers, which would refuse this one.
	return h.start("bench soak "+flags, "GORACE=halt_on_error=1 atexit_sleep_ms=0", "TENSORFERRY_CONFIG=missing.yaml",
		"PYTHONPATH="+pythonPackage(h.t))
}

func pythonPackage(t *testing.T) string {
	path, err := filepath.Abs(moduleRoot + "/python/src")
	require.NoError(t, err)
	return path
}

// needNamespaces skips the test for a user who cannot make the hosts of a soak.
func needNamespaces(t *testing.T) {
	for _, program := range []string{"ip", "tc", "ss", "nsenter"} {
		need(t, program)
	}
	if output, err := exec.Command(need(t, "unshare"), "--net", "true").CombinedOutput(); err != nil {
		t.Skipf("this user cannot make a network namespace: %s", output)
	}
}

// soakPython returns an interpreter that has the built package, or else nothing. CI must have one.
func soakPython(t *testing.T) string {
	python := cmp.Or(os.Getenv("PYTHON"), "python3")
	probe := exec.Command(python, "-c", "from tensorferry import Client")
	probe.Env = append(os.Environ(), "PYTHONPATH="+pythonPackage(t))
	output, err := probe.CombinedOutput()
	if err != nil && os.Getenv("CI") == "" {
		t.Logf("the soak runs without Python: %v: %s", err, output)
		return ""
	}
	require.NoError(t, err, "%s", output)
	return python
}

// steadyWorker returns the status of the soak's worker a, once that has staged passes.
func (h *benchHost) steadyWorker() (status *client.Status) {
	eventually(h.t, "the soak is under way", func() (bool, any) {
		dirs, _ := filepath.Glob(filepath.Join(h.temp, "*", "host0"))
		if len(dirs) == 0 {
			return false, "no directory"
		}
		c, err := client.Dialer{Dir: dirs[0]}.Dial(h.t.Context(), "a")
		if err != nil {
			return false, err
		}
		defer func() { _ = c.Close() }()
		status, err = c.Status(h.t.Context())
		return err == nil && status.PassesStaged > 0, err
	})
	return status
}

func soakReport(t *testing.T, p *process) (report soak.Report) {
	require.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &report))
	return report
}

func TestSoakKeepsEveryPromise(t *testing.T) {
	h := newSoakHost(t)
	duration, rounds := either("--duration 12s", "--duration 30s"), either(2, 3)
	p := h.startSoak(duration+" --seed 1 --json").exitsWithin(soakWaitLimit, 0)
	var fields map[string]any
	require.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &fields))
	assert.Subset(t, fields, map[string]any{"corrupted": 0.0, "lost": 0.0, "leaked_bytes": 0.0})
	assert.Positive(t, fields["passes"])
	assert.Greater(t, fields["faults"], either(20.0, 50.0))

	report := soakReport(t, p)
	for _, n := range []soak.Tally{report.Outcomes.Passes, report.Outcomes.Requests, report.Outcomes.Jobs} {
		assert.Positive(t, n.Delivered)
		assert.Equal(t, n.Accepted, n.Delivered+n.Reported+n.Abandoned)
	}
	assert.Positive(t, report.HeldAcrossDeaths)
	assert.Positive(t, min(report.Entries.Put, report.Entries.Matched, report.Entries.Got, report.Entries.HeldAcrossDeaths), "%+v", report.Entries)
	assert.Positive(t, report.Workers[0].PeakEvictions)
	assert.Positive(t, report.Workers[1].PeakCacheDiskBytes)
	var lives int
	var spilled int64
	for _, w := range report.Workers {
		require.Len(t, w.Samples, rounds)
		assert.Positive(t, w.Samples[rounds-1].MemoryBytes)
		assert.Positive(t, w.Samples[rounds-1].OpenFiles)
		lives, spilled = lives+w.Lives, spilled+w.PeakSpilledBytes
	}
	faults := report.FaultsByRole["worker"]
	assert.Equal(t, len(report.Workers)+faults["kill"]+faults["hang"]+faults["restart"], lives)
	assert.GreaterOrEqual(t, spilled, either[int64](0, 1), "the short soak may end before an arena has filled")
	assert.Positive(t, report.Workers[0].Samples[rounds-1].Jobs)
	h.awaitNoTrace()
}

func TestSoakOfThreeHosts(t *testing.T) {
	needNamespaces(t)
	h, python := newSoakHost(t), soakPython(t)
	p := h.startSoak("--hosts 3 --duration 14s --seed 1 --json --log log --worker-flag=--max-jobs=99 --python=" + python + " --worker-flag=--transport=" + *transport)
	assert.Equal(t, 99, h.steadyWorker().Jobs.Limit)
	report := soakReport(t, p.exitsWithin(soakWaitLimit, 0))

	assert.Empty(t, report.Broken)
	assert.Len(t, report.FaultsByRole["link"], 4)
	assert.Len(t, report.FaultsByRole["coordinator"], 4)
	assert.Positive(t, report.Outcomes.Passes.Delivered)
	assert.Positive(t, report.Jobs.Compared)
	assert.Positive(t, report.Jobs.Supervised)
	assert.Positive(t, report.Jobs.Prepared)
	assert.Positive(t, report.Weights.Loaded)
	assert.Positive(t, report.LinksEnded)
	assert.Positive(t, report.Workers[0].PeakPulledBytes+report.Workers[1].PeakPulledBytes)
	assert.Equal(t, python != "", report.PythonPasses > 0)
	assert.Contains(t, string(h.read("log")), "fault: link")
	h.awaitNoTrace()
}

func TestAKilledSoakOfThreeHostsLeavesNothing(t *testing.T) {
	needNamespaces(t)
	h := newSoakHost(t)
	p := h.startSoak("--hosts 3 --duration 3m")
	require.NoError(t, syscall.Kill(h.steadyWorker().PID, syscall.SIGSTOP))
	p.signal(syscall.SIGKILL)
	h.awaitNoTrace() // a namespace without a name goes with its last process
}

// awaitNoTrace waits until the soak's processes have gone, and checks that its files have too.
// What a worker has started ends just after that worker.
func (h *benchHost) awaitNoTrace() {
	eventually(h.t, "its processes have gone", func() (bool, any) { return len(h.processes()) == 0, h.processes() })
	h.requireNoTrace()
}

func TestSoakFindsBytesThatChange(t *testing.T) {
	h := newSoakHost(t)
	p := h.startSoak("--duration 3s --json")
	descriptors := fmt.Sprintf("/proc/%d/fd/*", h.steadyWorker().PID)
	scribble := func() {
		links, _ := filepath.Glob(descriptors)
		for _, link := range links {
			if target, _ := os.Readlink(link); !strings.HasPrefix(target, "/memfd:tensorferry:a ") {
				continue
			} else if segment, err := os.OpenFile(link, os.O_WRONLY, 0); err == nil {
				_, _ = segment.Write(make([]byte, mib)) // it may have been retired
				_ = segment.Close()
			}
		}
	}
	eventually(t, "the soak has printed its report", func() (bool, any) {
		scribble()
		return p.stdout.String() != "", &p.stderr
	})
	p.exits(1).complains("fails its checksum")
	assert.Positive(t, soakReport(t, p).Corrupted)
	h.awaitNoTrace()
}

func TestSoakReportsADeathThatItDidNotCause(t *testing.T) {
	h := newSoakHost(t)
	p := h.startSoak("--duration 3m")
	require.NoError(t, syscall.Kill(h.steadyWorker().PID, syscall.SIGKILL))
	p.exits(1).complains("worker-a0 ended by itself (killed by SIGKILL)")
	assert.Contains(t, p.stdout.String(), "0 corrupted, 0 lost")
	h.awaitNoTrace()
}

func TestSoakLeavesNoProcessHoweverItEnds(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			h := newSoakHost(t)
			p := h.startSoak("--duration 3m --json")
			require.NoError(t, syscall.Kill(h.steadyWorker().PID, syscall.SIGSTOP))
			p.signal(signal)
			if signal == syscall.SIGINT {
				p.exits(1).complains("interrupted")
				assert.Positive(t, soakReport(t, p).Seconds)
			}
			h.awaitNoTrace()
		})
	}
}

func TestSoakTellsWrongUsageFromFailure(t *testing.T) {
	h := newBenchHost(t)
	h.start("bench soak --duration 0s").exits(2).complains("at least 1s", "--help")
	h.start("bench soak --hosts 2").exits(2).complains("1 host or 3, not 2")
	h.start("bench soak --python false").exits(2).complains("cannot import tensorferry")
	h.start("bench soak --seed -1").exits(2).complains("--seed")
	h.start("bench --svg missing/plot.svg").exits(1).complains("missing/plot.svg")
	h.awaitNoTrace()
}
