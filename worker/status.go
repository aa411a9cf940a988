package worker

import (
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status is what `tensorferry status --json` prints.
type Status = wire.Status

// Status describes the worker. After Close, it gives only the name and the
// state "stopped".
func (w *Worker) Status() *Status {
	if !w.enter() {
		return &Status{Name: w.name, PID: os.Getpid(), State: "stopped"}
	}
	defer w.running.Done()
	status, info, stats := w.core.Status(), w.device.Info(), w.device.Stats()
	status.PID, status.State = os.Getpid(), "available"
	status.DeviceSyncs, status.DeviceCopies = stats.Syncs, stats.Copies
	status.Device = wire.DeviceStatus{
		Kind:          info.Kind,
		Name:          info.Name,
		UUID:          info.UUID,
		MemoryBytes:   info.MemoryBytes,
		Driver:        info.Driver,
		PCIe:          describeLink(info.PCIe),
		MaxPCIe:       describeLink(info.MaxPCIe),
		CopyPath:      info.CopyPath,
		Fallback:      w.fallback,
		PinnedBytes:   stats.PinnedBytes,
		UnpinnedBytes: stats.UnpinnedBytes,
		Imports:       stats.Imports,
		PassesByPath:  make(map[string]uint64),
	}
	status.Warnings = append(append([]string{}, info.Warnings...), status.Warnings...)
	if w.fallback != "" {
		status.Warnings = append(status.Warnings, "running in CPU mode: "+w.fallback)
	}
	if w.node >= 0 {
		status.Device.NUMANode = new(w.node)
	}
	if remote := w.remote.Load(); remote > 0 {
		status.Warnings = append(status.Warnings, fmt.Sprintf("%s of the arena is not on the GPU's NUMA node, %d, so copies cross between sockets", units.Size(remote), w.node))
	}
	for path, passes := range stats.Passes {
		if passes > 0 {
			status.Device.PassesByPath[cuda.Path(path).String()] = passes
		}
	}
	if spilled := status.Arena.SpilledBytes; spilled > 0 {
		status.Warnings = append(status.Warnings, units.Size(spilled)+" did not fit the arena and lie in spill files")
	}
	return &status
}

func describeLink(link cuda.Link) string {
	if link == (cuda.Link{}) {
		return ""
	}
	return fmt.Sprintf("Gen%d x%d", link.Generation, link.Width)
}
