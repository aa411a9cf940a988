package bench

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/tensorferry/tensorferry/cuda"
)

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
		CPU:      cpuModel(),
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

func cpuModel() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			return strings.TrimSpace(value)
		}
	}
	return runtime.GOARCH
}
