package bench

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/pool/member"
)

// Report is what `tensorferry bench --json` prints.
type Report struct {
	Machine Machine  `json:"machine"`
	Results []Result `json:"results"`
	// Checks compares figures of this run with the project's targets.
	Checks []Check      `json:"checks"`
	Pool   *Convergence `json:"pool,omitempty"`
}

// Result is one workload on one path. Rates are medians over the rounds, and a
// spread is the distance between their quartiles as a share of the median.
type Result struct {
	Workload string `json:"workload"`
	Path     string `json:"path"`
	Tensors  int    `json:"tensors"` // in a pass
	Bytes    int    `json:"bytes"`   // in a pass

	GBps       float64 `json:"gbps"` // 10^9 bytes a second
	Spread     float64 `json:"spread"`
	PassesPerS float64 `json:"passes_per_s"`
	P50us      float64 `json:"p50_us"`
	P99us      float64 `json:"p99_us"`

	CeilingGBps   float64 `json:"ceiling_gbps"`
	CeilingSpread float64 `json:"ceiling_spread"`
	Ceiling       string  `json:"ceiling"` // the method that was fastest
	Ratio         float64 `json:"ratio"`

	// Baselines gives, for path stage, the GB/s of simpler ways to copy.
	Baselines map[string]float64 `json:"baselines,omitempty"`
}

// Check is a ratio and its target.
type Check struct {
	Name   string  `json:"name"`
	Value  float64 `json:"value"`
	Target float64 `json:"target"`
	AtMost bool    `json:"at_most"` // else at least
	Met    bool    `json:"met"`
	Detail string  `json:"detail,omitempty"` // the figures behind it
}

// atLeast and atMost return a Check, whose Detail is formatted as by fmt.Sprintf.
func atLeast(name string, value, target float64, format string, args ...any) Check {
	return Check{name, value, target, false, value >= target, fmt.Sprintf(format, args...)}
}

func atMost(name string, value, target float64, format string, args ...any) Check {
	return Check{name, value, target, true, value <= target, fmt.Sprintf(format, args...)}
}

// The shares of the ceiling to reach, by path and workload.
var (
	cpuTargets = map[[2]string]float64{
		{"stage", "decode"}: 0.85, {"stage", "rows"}: 0.85, {"stage", "kv"}: 0.95, {"stage", "large"}: 0.95,
		{"e2e", "decode"}: 0.6, {"e2e", "kv"}: 0.85, {"e2e", "large"}: 0.85,
		{"peer", "decode"}:  0.4,
		{"remote", "large"}: 0.95, {"link", "large"}: 0.95, {"remote-ucx", "large"}: 0.85, {"link-ucx", "large"}: 0.85,
	}
	gpuTargets = map[[2]string]float64{{"stage", "kv"}: 0.95, {"stage", "large"}: 0.95, {"overlap", "rows"}: 0.8}
)

func (r *Report) checkResults() {
	targets := cpuTargets
	if r.Machine.GPU != "" {
		targets = gpuTargets
	}
	for _, result := range r.Results {
		if target, ok := targets[[2]string{result.Path, result.Workload}]; ok {
			r.Checks = append(r.Checks, atLeast(result.Path+" "+result.Workload+" / ceiling", result.Ratio, target, ""))
		}
		if loop, ok := result.Baselines[asyncLoop]; ok && result.Workload == "decode" {
			r.Checks = append(r.Checks, atLeast("stage decode / async loop", result.GBps/loop, 5, ""))
		}
	}
}

// withoutTimes drops every figure, for a driver whose times mean nothing.
func (r *Report) withoutTimes() {
	for i, old := range r.Results {
		r.Results[i] = Result{Workload: old.Workload, Path: old.Path, Tensors: old.Tensors, Bytes: old.Bytes}
	}
	r.Checks = []Check{}
}

// Machine describes where a report was made.
type Machine struct {
	CPU      string `json:"cpu"`
	Cores    int    `json:"cores"`
	Kernel   string `json:"kernel"`
	Go       string `json:"go"`
	Device   string `json:"device"` // "cpu" or "cuda"
	GPU      string `json:"gpu,omitempty"`
	PCIe     string `json:"pcie,omitempty"`
	Driver   string `json:"driver,omitempty"`
	CopyPath string `json:"copy_path"`
	// Fake says that the driver is the tests' fake. Its times mean nothing, so
	// every figure of the report is zero.
	Fake bool `json:"fake,omitempty"`
}

func describeMachine(info cuda.Info) Machine {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	m := Machine{
		CPU:      member.Chip(),
		Cores:    runtime.GOMAXPROCS(0),
		Kernel:   strings.TrimSpace(string(kernel)),
		Go:       runtime.Version(),
		Device:   info.Kind,
		CopyPath: info.CopyPath,
	}
	if info.Kind == cuda.KindCUDA {
		m.GPU, m.Driver, m.Fake = info.Name, info.Driver, isFake(info)
		if link := info.MaxPCIe; link.Width > 0 {
			m.PCIe = fmt.Sprintf("Gen%d x%d", link.Generation, link.Width)
		}
	}
	return m
}

func isFake(info cuda.Info) bool {
	return info.Kind == cuda.KindCUDA && strings.HasPrefix(info.Name, "Fake")
}
