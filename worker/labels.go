package worker

import (
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/members"
)

// profileOf adds the device's own labels to those that are configured.
func profileOf(device cuda.Device, config Config) label.Profile {
	automatic := []string{"cpu"}
	if info := device.Info(); info.Kind != "cpu" {
		automatic = label.OfGPU(info.Name)
	}
	configured := label.Profile{Labels: config.Labels, Mandatory: config.MandatoryLabels}
	return configured.With(label.Profile{Labels: automatic})
}

// posts returns where a graph's nodes may be placed. The first is the worker itself.
// A reload may change them.
func (w *Worker) posts() []label.Post {
	return append([]label.Post{{Profile: *w.profile.Load()}}, w.runners.Posts()...)
}

// neighbours lists the other workers that may be running: on this host, and in the pool.
func (w *Worker) neighbours() []string {
	names := make(map[string]bool)
	for _, name := range w.dir.Workers() {
		names[name] = w.dir.Running(name)
	}
	if w.pool != nil {
		for name, member := range w.pool.View().Workers {
			names[name] = names[name] || member.Connected()
		}
	}
	maps.DeleteFunc(names, func(name string, running bool) bool { return !running || name == w.name })
	return slices.Sorted(maps.Keys(names))
}

// lostMembers lists the other workers that the pool has lost, and reports whether its members are known at all.
func lostMembers(w *Worker) (lost []string, known bool) {
	if w.pool == nil {
		return nil, true
	}
	view := w.pool.View()
	for name, member := range view.Workers {
		if member.State == members.Lost && name != w.name {
			lost = append(lost, name)
		}
	}
	return lost, view.Index > 0
}
