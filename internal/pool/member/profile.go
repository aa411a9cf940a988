package member

import (
	"cmp"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// describeHost adds this host to a profile of a device.
func describeHost(p state.Profile) state.Profile {
	p.Machine, _ = os.Hostname()
	p.Chip = Chip()
	interfaces, _ := net.Interfaces()
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0 && len(p.Interfaces) < 32 {
			p.Interfaces = append(p.Interfaces, i.Name)
		}
	}
	memory := fields("/proc/meminfo")
	size := func(key string) int64 {
		kib, _ := strconv.ParseInt(strings.TrimSuffix(memory[key], " kB"), 10, 64)
		return kib << 10
	}
	p.MemoryBytes, p.MemoryUsedBytes = size("MemTotal"), size("MemTotal")-size("MemAvailable")
	p.SwapBytes, p.SwapUsedBytes = size("SwapTotal"), size("SwapTotal")-size("SwapFree")
	return p
}

// Chip names the host's processor, or else its architecture.
func Chip() string { return cmp.Or(fields("/proc/cpuinfo")["model name"], runtime.GOARCH) }

func fields(path string) map[string]string {
	text, _ := os.ReadFile(path)
	values := make(map[string]string)
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		values[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return values
}
