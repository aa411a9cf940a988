package gpu

import (
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// List describes the GPUs that this process sees, by ordinal, and creates a
// context on none. The driver applies CUDA_VISIBLE_DEVICES, as it was at the
// process's first use of CUDA. CopyPath is empty. If there is no GPU, the error
// says why in words fit for an operator.
func List() ([]cuda.Info, error) { return list(systemNVML) }

func list(loadNVML nvmlLoader) ([]cuda.Info, error) {
	visible, err := native.List()
	if err != nil {
		return nil, err
	}
	infos := make([]cuda.Info, len(visible))
	for ordinal, p := range visible {
		info, card := describe(ordinal, p, loadNVML)
		info.PCIe = card.link()
		infos[ordinal] = info
	}
	return infos, nil
}

// describe returns what never changes about a GPU, and its card if NVML knows it.
func describe(ordinal int, p native.Properties, loadNVML nvmlLoader) (cuda.Info, *card) {
	id := p.UUID
	info := cuda.Info{
		Kind:        cuda.KindCUDA,
		Ordinal:     ordinal,
		Name:        p.Name,
		UUID:        fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
		MemoryBytes: p.MemoryBytes,
		Exclusive:   p.Exclusive,
		NUMANode:    numaNode(os.DirFS("/"), p.NUMANode, p.PCIBusID),
		PCIBusID:    p.PCIBusID,
		Driver:      fmt.Sprintf("%d.%d", p.DriverVersion/1000, p.DriverVersion%1000/10),
	}
	card, err := findCard(&info, loadNVML)
	if err != nil {
		info.Warnings = []string{fmt.Sprintf("The PCIe link is unknown, and Xid errors are not watched: %v.", err)}
	} else if err := card.refine(&info); err != nil {
		info.Warnings = []string{fmt.Sprintf("The PCIe link is unknown: %v.", err)}
	}
	return info, card
}

// numaNode returns the node that the driver reported, else the one that sysfs,
// under root, has for the PCI device, else -1.
func numaNode(root fs.FS, reported int, busID string) int {
	if reported >= 0 {
		return reported
	}
	// Drivers write the id in capitals, and some with a longer domain.
	var domain, bus, device, function uint
	if _, err := fmt.Sscanf(busID, "%x:%x:%x.%x", &domain, &bus, &device, &function); err != nil {
		return -1
	}
	path := fmt.Sprintf("sys/bus/pci/devices/%04x:%02x:%02x.%x/numa_node", domain, bus, device, function)
	text, _ := fs.ReadFile(root, path) // a file that cannot be read has no number
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}
