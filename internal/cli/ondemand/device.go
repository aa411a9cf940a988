package ondemand

import (
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Worker is the default worker of a device.
type Worker struct {
	Name string
	GPU  string // its UUID, or empty for CPU mode
}

// For returns the default worker of a device: "cpu", or a GPU that this process sees, as "cuda:N"
// or by its UUID. The name comes from the UUID, since processes number GPUs in different ways.
func For(device string) (Worker, error) {
	if device == "cpu" {
		return Worker{Name: wire.DefaultWorker}, nil
	}
	visible, err := gpu.List()
	if err != nil {
		return Worker{}, fmt.Errorf("device %.80q: %w", device, err)
	}
	var names []string
	for _, info := range visible {
		ordinal := fmt.Sprint("cuda:", info.Ordinal)
		id := bareUUID(info.UUID)
		if device == ordinal || bareUUID(device) == id {
			return Worker{Name: wire.DefaultWorker + "-" + id[len(id)-8:], GPU: info.UUID}, nil
		}
		names = append(names, fmt.Sprintf("%s (%s)", ordinal, info.UUID))
	}
	return Worker{}, fmt.Errorf("device %.80q is neither cpu nor a GPU that this process sees: %s",
		device, strings.Join(names, ", "))
}

func bareUUID(uuid string) string {
	return strings.TrimPrefix(strings.TrimPrefix(strings.ToLower(uuid), "gpu-"), "mig-")
}
