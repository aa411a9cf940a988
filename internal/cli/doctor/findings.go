package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/units"
)

// Level is how bad a finding is.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Warning Level = "warning" // it works, but not as well as it could
	Problem Level = "problem" // workers will fail
)

// Finding is the result of one check. Unless it is OK, it has a fix.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

func finding(check, format string, args ...any) Finding {
	return Finding{Check: check, Level: OK, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) withFix(level Level, fix string) Finding {
	f.Level, f.Fix = level, fix
	return f
}

func checkDriver(gpus []cuda.Info, err error) Finding {
	if err != nil {
		return finding("driver", "no GPU, so workers run in CPU mode: %v", err).withFix(Warning,
			"install NVIDIA's driver; in a container, add --gpus all; check that CUDA_VISIBLE_DEVICES hides nothing")
	}
	f := finding("driver", "CUDA %s, with %s", gpus[0].Driver, termtext.Count(len(gpus), "GPU", "GPUs"))
	var major, minor int
	_, _ = fmt.Sscanf(gpus[0].Driver, "%d.%d", &major, &minor)
	if major*100+minor < 1208 {
		f.Detail += "; it has no batched copy, so many small tensors are slow"
		return f.withFix(Warning, "upgrade to a driver for CUDA 12.8 or later")
	}
	return f
}

func checkDevice(gpu cuda.Info) Finding {
	return finding("device", "gpu%d is %s, %s, %s", gpu.Ordinal, gpu.Name, units.Size(gpu.MemoryBytes), gpu.UUID)
}

// checkLink needs the link as it was just after a copy, since an idle GPU slows it down.
func checkLink(gpu cuda.Info) Finding {
	now, best := gpu.PCIe, gpu.MaxPCIe
	if now == (cuda.Link{}) {
		return finding("pcie", "gpu%d: %s",
			gpu.Ordinal, cmp.Or(strings.Join(gpu.Warnings, " "), "the link is unknown")).withFix(Warning,
			"make libnvidia-ml.so.1 available; in a container, add utility to NVIDIA_DRIVER_CAPABILITIES")
	}
	f := finding("pcie", "gpu%d runs at Gen%d x%d, and could at Gen%d x%d",
		gpu.Ordinal, now.Generation, now.Width, best.Generation, best.Width)
	switch {
	case now.Width < best.Width:
		return f.withFix(Warning,
			"move the card to a slot with all its lanes, or check the riser and the BIOS's bifurcation")
	case now.Generation < best.Generation:
		return f.withFix(Warning, "raise the slot's speed in the BIOS, and turn PCIe power saving (ASPM) off")
	}
	return finding("pcie", "gpu%d runs at its best, Gen%d x%d", gpu.Ordinal, now.Generation, now.Width)
}

// checkNUMA takes the host's number of nodes, and the bytes of an arena that were not on the GPU's.
func checkNUMA(gpu cuda.Info, nodes int, offNode int64) Finding {
	switch {
	case nodes <= 1:
		return finding("numa", "the host has one node")
	case gpu.Kind != cuda.KindCUDA:
		return finding("numa", "the host has %d nodes, and no GPU to be near", nodes)
	case gpu.NUMANode < 0:
		return finding("numa", "the host has %d nodes, and does not say which gpu%d is on",
			nodes, gpu.Ordinal).withFix(Warning,
			"start its worker under numactl, on the node that nvidia-smi topo -m gives")
	case offNode > 0:
		return finding("numa", "gpu%d: %s of the arena is not on the GPU's NUMA node, %d, "+
			"so copies cross between sockets", gpu.Ordinal, units.Size(offNode), gpu.NUMANode).withFix(Warning,
			fmt.Sprintf("allow memory of node %d (cpuset.mems, docker run --cpuset-mems), and keep some of it free",
				gpu.NUMANode))
	}
	return finding("numa", "gpu%d and its arena are on node %d", gpu.Ordinal, gpu.NUMANode)
}

// checkMemory takes the errors of committing one segment, and all the arenas.
func checkMemory(workers int, arena int64, segment, all error) Finding {
	arenas := fmt.Sprintf("%s of %s", termtext.Count(workers, "arena", "arenas"), units.Size(arena))
	const fix = "lower --arena and --segment, or give the workers more memory"
	switch {
	case segment != nil:
		return finding("memory", "no worker can start: %v", segment).withFix(Problem, fix)
	case all != nil:
		return finding("memory", "%s would not fit: %v", arenas, all).withFix(Warning, fix)
	}
	return finding("memory", "there is room for %s", arenas)
}

func checkWorker(w survey.Worker) Finding {
	f := finding("worker", "%s is %s", w.Name, w.State)
	switch {
	case w.State == survey.StateDead:
		f.Detail += ": " + w.Trouble()
		return f.withFix(Warning, "look in its log for the cause; its next start takes the files over")
	case !w.Serving():
		f.Detail += ": " + w.Trouble()
		return f.withFix(Warning,
			fmt.Sprintf("look at its log and at process %d, and restart it if it stays so", w.PID))
	case w.WaitingSends > 0 && len(w.Holders) > 0:
		h := w.Holders[0]
		f.Detail += fmt.Sprintf(", with %s; %s has held %s for %s",
			termtext.Count(w.WaitingSends, "send waiting", "sends waiting"), h.Title(), units.Size(h.Bytes),
			termtext.Age(h.AgeSeconds))
		return f.withFix(Warning,
			"start or speed up its consumers, purge a channel that nobody reads, or raise --arena and --channel-limit")
	}
	return f
}

// checkTransport says how a worker's tensors reach other hosts.
func checkTransport(w survey.Worker) (findings []Finding) {
	if !w.Serving() || w.Pool == nil {
		return nil
	}
	ucx := w.Pool.UCX
	if ucx != nil && ucx.RDMA {
		f := finding("transport", "%s has UCX %s, with RDMA on %s", w.Name, ucx.Version, ucx.Devices)
		findings = append(findings, f)
	} else if ucx != nil {
		f := finding("transport", "%s has UCX %s with no RDMA device, so it uses TCP on %s",
			w.Name, ucx.Version, ucx.Devices)
		findings = append(findings, f.withFix(Warning,
			"give --ucx-devices an active port that ibv_devinfo lists, or use --transport tls, which encrypts"))
	}
	for _, link := range w.Pool.Links {
		f := finding("transport", "%s reaches %s by %s on %s", w.Name, link.Peer, link.Transport, link.Device)
		if ucx != nil && link.Transport != "ucx" {
			f = f.withFix(Warning, fmt.Sprintf("start %s with --transport ucx too", link.Peer))
		}
		findings = append(findings, f)
	}
	return findings
}
