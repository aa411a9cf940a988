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

// A card is a GPU as NVML knows it.
type card struct {
	lib      nvml.Interface
	device   nvml.Device
	board    nvml.Device // the parent of a MIG instance, or else device
	instance bool        // whether device is a MIG instance
	hasLink  bool        // whether NVML can read the PCIe link
}

// findCard matches by UUID, since NVML numbers GPUs in another order than CUDA,
// and ignores CUDA_VISIBLE_DEVICES. It corrects the UUID of a MIG instance.
func findCard(info *cuda.Info, load nvmlLoader) (*card, error) {
	lib, err := load()
	if err != nil {
		return nil, err
	}
	dev, ret := lib.DeviceGetHandleByUUID(info.UUID)
	if ret == nvml.SUCCESS {
		return &card{lib: lib, device: dev, board: dev}, nil
	}
	// A MIG instance goes by another prefix.
	uuid := "MIG-" + strings.TrimPrefix(info.UUID, "GPU-")
	dev, migRet := lib.DeviceGetHandleByUUID(uuid)
	if migRet != nvml.SUCCESS {
		return nil, fmt.Errorf("NVML does not know %s: %w", info.UUID, ret)
	}
	info.UUID = uuid
	board, ret := dev.GetDeviceHandleFromMigDeviceHandle()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("NVML does not know the parent of %s: %w", uuid, ret)
	}
	return &card{lib: lib, device: dev, board: board, instance: true}, nil
}

// refine adds NVML's answers to info, which holds the driver's. Its error says
// why the link is unknown.
func (c *card) refine(info *cuda.Info) error {
	if name, ret := c.device.GetName(); ret == nvml.SUCCESS {
		info.Name = name
	}
	if memory, ret := c.device.GetMemoryInfo(); ret == nvml.SUCCESS {
		info.MemoryBytes, info.UsedBytes = int64(memory.Total), int64(memory.Used)
	}
	var ret nvml.Return
	info.MaxPCIe, ret = readLink(c.board.GetMaxPcieLinkGeneration, c.board.GetMaxPcieLinkWidth)
	if ret != nvml.SUCCESS {
		return fmt.Errorf("NVML cannot read it: %w", ret)
	}
	c.hasLink = true
	return nil
}

// link reads the PCIe link, which slows down on an idle GPU. It is zero if that is unknown, or c is nil.
func (c *card) link() (link cuda.Link) {
	if c != nil && c.hasLink {
		link, _ = readLink(c.board.GetCurrPcieLinkGeneration, c.board.GetCurrPcieLinkWidth)
	}
	return link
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
