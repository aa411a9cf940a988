package member

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/shm"
)

// Describe returns the part of a worker's profile that stays as it was at its start. The worker offers
// graphs the given memory, or if that is zero, what is free now. A later figure would count the nodes
// that run by then a second time, beside the pool's promises to them.
func Describe(device cuda.Info, runtimeDir string, arena, memory int64) state.Profile {
	p := state.Profile{Device: device.Name, DeviceBytes: device.MemoryBytes, ArenaBytes: arena}
	p.Host = HostID(runtimeDir)
	switch {
	case memory > 0:
		p.OfferedBytes = memory
	case device.Kind == cuda.KindCUDA:
		p.OfferedBytes, p.MemoryID = device.MemoryBytes-device.UsedBytes, device.UUID
	default:
		total, _ := shm.TotalMemory() // containers with different limits do not share one
		p.OfferedBytes, _ = shm.FreeMemory()
		p.MemoryID = digest(kernelID(), total)
	}
	return p
}

// HostID is the same for the workers that read each other's arenas in place. It is empty if that is not known.
func HostID(runtimeDir string) string {
	var dir unix.Stat_t
	if unix.Stat(runtimeDir, &dir) != nil {
		return ""
	}
	return digest(kernelID(), dir.Dev, dir.Ino)
}

func kernelID() string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	machine, _ := os.Hostname()
	return cmp.Or(string(boot), machine)
}

// digest returns a short name for some values.
func digest(values ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, values...))
	return fmt.Sprintf("%x", sum[:8])
}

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
