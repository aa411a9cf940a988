package gpu

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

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
	text, err := fs.ReadFile(root, fmt.Sprintf("sys/bus/pci/devices/%04x:%02x:%02x.%x/numa_node", domain, bus, device, function))
	if err != nil {
		return -1
	}
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}
