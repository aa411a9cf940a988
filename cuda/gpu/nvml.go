package gpu

import (
	"fmt"
	"strings"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/tensorferry/tensorferry/cuda"
)

// An nvmlLoader returns an initialised NVML, or an error and no library: after
// a failed Init, any other call into go-nvml kills the process.
type nvmlLoader func() (nvml.Interface, error)

// systemNVML initialises NVML once and never shuts it down. Shutdown unloads
// the library, while go-nvml's lazily bound symbols keep pointing into it.
var systemNVML = sync.OnceValues(func() (nvml.Interface, error) { return initNVML(nvml.New()) })

func initNVML(lib nvml.Interface) (nvml.Interface, error) {
	if ret := lib.Init(); ret != nvml.SUCCESS {
		return nil, fmt.Errorf("NVML (libnvidia-ml.so.1) did not start: %w", ret)
	}
	return lib, nil
}

// A linkReader returns the PCIe link as it is now; an idle GPU slows it down.
type linkReader func() cuda.Link

// describe refines info, which holds the driver's answers, with NVML's. It
// matches by UUID, since NVML numbers GPUs in another order than CUDA.
func describe(info *cuda.Info, load nvmlLoader) (linkReader, error) {
	lib, err := load()
	if err != nil {
		return nil, err
	}
	dev, ret := lib.DeviceGetHandleByUUID(info.UUID)
	board := dev
	if ret != nvml.SUCCESS {
		// A MIG instance goes by another prefix, and its link is its parent's.
		uuid := "MIG-" + strings.TrimPrefix(info.UUID, "GPU-")
		var migRet nvml.Return
		if dev, migRet = lib.DeviceGetHandleByUUID(uuid); migRet != nvml.SUCCESS {
			return nil, fmt.Errorf("NVML does not know %s: %w", info.UUID, ret)
		}
		info.UUID = uuid
		if board, ret = dev.GetDeviceHandleFromMigDeviceHandle(); ret != nvml.SUCCESS {
			return nil, fmt.Errorf("NVML does not know the parent of %s: %w", uuid, ret)
		}
	}

	if name, ret := dev.GetName(); ret == nvml.SUCCESS {
		info.Name = name
	}
	if memory, ret := dev.GetMemoryInfo(); ret == nvml.SUCCESS {
		info.MemoryBytes = int64(memory.Total)
	}
	if info.MaxPCIe, ret = readLink(board.GetMaxPcieLinkGeneration, board.GetMaxPcieLinkWidth); ret != nvml.SUCCESS {
		return nil, fmt.Errorf("NVML cannot read it: %w", ret)
	}
	return func() cuda.Link {
		link, _ := readLink(board.GetCurrPcieLinkGeneration, board.GetCurrPcieLinkWidth)
		return link
	}, nil
}

// readLink returns the zero Link unless NVML knows both numbers.
func readLink(generation, width func() (int, nvml.Return)) (cuda.Link, nvml.Return) {
	g, ret := generation()
	if ret != nvml.SUCCESS {
		return cuda.Link{}, ret
	}
	w, ret := width()
	if ret != nvml.SUCCESS {
		return cuda.Link{}, ret
	}
	return cuda.Link{Generation: g, Width: w}, nvml.SUCCESS
}
