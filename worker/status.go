package worker

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// Status is what `tensorferry status --json` prints.
type Status = wire.Status

// Status describes the worker. After Close, it gives little more than the name
// and the state "stopped".
func (w *Worker) Status() *Status { return w.status(true) }

// status without the details takes no lock that staging needs.
func (w *Worker) status(details bool) *Status {
	status := Status{
		Peers: []string{}, Holders: []wire.HolderStatus{}, Channels: []wire.ChannelStatus{}, Keys: []wire.KeyStatus{},
		Graphs: []wire.GraphStatus{}, Runners: []wire.RunnerStatus{},
		Warnings: []string{}, Labels: []string{}, MandatoryLabels: []string{},
	}
	w.mu.Lock()
	outcome, fault := w.boot.Outcome()
	missing := w.boot.Missing()
	w.mu.Unlock()
	lost := context.Cause(w.lost)
	open := w.enter()
	if open {
		defer w.running.Done()
	}
	if details && open && outcome == boot.Available {
		status = w.core.Status()
		profile := w.profile.Load()
		status.Labels, status.MandatoryLabels = profile.Labels, profile.Mandatory
		status.Runners = w.runnerStatus()
		w.describeDevice(&status)
		w.pool.describe(&status)
	}
	switch {
	case !open:
		status.State = wire.StateStopped
	case fault != nil:
		status.State, status.Fault = wire.StateFaulted, fault.Error()
	case lost != nil:
		status.State, status.Fault = wire.StateFaulted, lost.Error()
	case w.ended.Err() != nil:
		status.State = wire.StateStopped
	case outcome != boot.Available:
		status.State, status.Missing = wire.StateBooting, missing
	case w.draining.Load():
		status.State = wire.StateDraining
	default:
		status.State = wire.StateAvailable
	}
	status.Name, status.Generation = w.name, fmt.Sprintf("%016x", w.generation)
	if details {
		status.Events = w.events.Status()
	}
	status.PID, status.UptimeSeconds = os.Getpid(), time.Since(w.since).Seconds()
	if server := w.http.Load(); server != nil {
		status.HTTP = server.Addr()
	}
	return &status
}

// maxListed keeps a status within a frame.
const maxListed = 10_000

// abridge cuts the lists that can be long, and warns of that.
func abridge(s *Status) *Status {
	s.Warnings = s.Warnings[:min(len(s.Warnings), maxListed/10)]
	s.Holders = firstOf(s, "holders", s.Holders)
	s.Channels = firstOf(s, "channels", s.Channels)
	s.Keys = firstOf(s, "keys", s.Keys)
	return s
}

func firstOf[T any](s *Status, what string, all []T) []T {
	if len(all) <= maxListed {
		return all
	}
	warn(s, "only %d of the %d %s are listed", maxListed, len(all), what)
	return all[:maxListed]
}

func warn(s *Status, format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

func (w *Worker) describeDevice(status *Status) {
	info, stats := w.device.Info(), w.device.Stats()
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
		warn(status, "running in CPU mode: %s", w.fallback)
	}
	if w.node >= 0 {
		status.Device.NUMANode = new(w.node)
	}
	if remote := w.offNode.Load(); remote > 0 {
		status.Device.OffNodeBytes = remote
		warn(status, "%s of the arena is not on the GPU's NUMA node, %d, so copies cross between sockets",
			units.Size(remote), w.node)
	}
	for path, passes := range stats.Passes {
		if passes > 0 {
			status.Device.PassesByPath[cuda.Path(path).String()] = passes
		}
	}
	if spilled := status.Arena.SpilledBytes; spilled > 0 {
		warn(status, "%s did not fit the arena and lie in spill files", units.Size(spilled))
	}
	if waiting := sock.WaitingFiles(); waiting > 0 {
		warn(status, "%d connections wait because this user has more file descriptors in flight than ulimit -n; "+
			"raise that, or end the processes that do not read", waiting)
	}
}

func describeLink(link cuda.Link) string {
	if link == (cuda.Link{}) {
		return ""
	}
	return fmt.Sprintf("Gen%d x%d", link.Generation, link.Width)
}
