package worker

import (
	"errors"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/cuda/gpu"
)

var errExclusive = errors.New("the GPU is in exclusive-process mode, so the worker leaves its one context to the model")

// exclusiveGPU is a GPU that allows one context, which the worker must not
// take. Clients still find the worker by that GPU, and copy their tensors
// themselves.
type exclusiveGPU struct {
	cpu.Device
	info cuda.Info
}

// openGPU opens a GPU, unless that would lock the model's process out of it.
func openGPU(ordinal int, standalone bool) (cuda.Device, error) {
	if standalone {
		all, err := gpu.List()
		if err == nil && ordinal < len(all) && all[ordinal].Exclusive {
			info := all[ordinal]
			info.CopyPath = "client"
			info.Warnings = append(info.Warnings,
				"Clients copy their GPU tensors themselves: "+errExclusive.Error()+".")
			return &exclusiveGPU{info: info}, nil
		}
	}
	return gpu.Open(ordinal)
}

func (d *exclusiveGPU) Info() cuda.Info { return d.info }

func (*exclusiveGPU) Import(cuda.Handle) (cuda.Ptr, int64, error) { return 0, 0, errExclusive }

func (*exclusiveGPU) ImportEvent(cuda.Handle) (cuda.Event, error) { return nil, errExclusive }
