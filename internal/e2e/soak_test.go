package e2e

import (
	"encoding/json"
	"fmt"
	"os"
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
	return h.start("bench soak "+flags, "GORACE=halt_on_error=1 atexit_sleep_ms=0", "TENSORFERRY_CONFIG=missing.yaml")
}

// steadyWorker returns the status of the soak's worker a, once that has staged passes.
func (h *benchHost) steadyWorker() (status *client.Status) {
	eventually(h.t, "the soak is under way", func() (bool, any) {
		dirs := list(h.t, h.temp)
		if len(dirs) == 0 {
			return false, "no directory"
		}
		c, err := client.Dialer{Dir: filepath.Join(h.temp, dirs[0])}.Dial(h.t.Context(), "a")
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
	h.requireNoTrace()
}

func TestSoakReportsADeathThatItDidNotCause(t *testing.T) {
	h := newSoakHost(t)
	p := h.startSoak("--duration 10m")
	require.NoError(t, syscall.Kill(h.steadyWorker().PID, syscall.SIGKILL))
	p.exits(1).complains("worker-a0 ended by itself (killed by SIGKILL)")
	assert.Contains(t, p.stdout.String(), "0 corrupted, 0 lost")
	h.requireNoTrace()
}

func TestSoakLeavesNoProcessHoweverItEnds(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			h := newSoakHost(t)
			p := h.startSoak("--duration 10m --json")
			require.NoError(t, syscall.Kill(h.steadyWorker().PID, syscall.SIGSTOP))
			p.signal(signal)
			if signal == syscall.SIGINT {
				p.exits(1).complains("interrupted")
				assert.Positive(t, soakReport(t, p).Seconds)
				h.requireNoTrace()
			}
			eventually(t, "its processes have gone", func() (bool, any) { return len(h.processes()) == 0, h.processes() })
		})
	}
}

func TestSoakTellsWrongUsageFromFailure(t *testing.T) {
	h := newBenchHost(t)
	h.start("bench soak --duration 0s").exits(2).complains("at least 1s", "--help")
	h.start("bench soak --seed -1").exits(2).complains("--seed")
	h.start("bench --svg missing/plot.svg").exits(1).complains("missing/plot.svg")
	h.requireNoTrace()
}
