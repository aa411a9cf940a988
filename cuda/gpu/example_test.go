package gpu_test

import (
	"fmt"
	"log"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/cuda/gpu"
)

// Two pieces of a GPU's memory come back in one pass. On a host without a GPU,
// this says why there is none, and goes on in CPU mode as a worker would.
func Example() {
	var device cuda.Device
	device, err := gpu.Open(0)
	if err != nil {
		log.Printf("there is no GPU, so the CPU stands in: %v", err)
		device = new(cpu.Device)
	}
	defer func() { _ = device.Close() }()

	const text = "tensors by ferry"
	ptr, err := device.Alloc(int64(len(text)))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = device.Free(ptr) }()
	if err := device.ToDevice([]cuda.Copy{{Host: []byte(text), Device: ptr}}); err != nil {
		log.Fatal(err)
	}

	host := make([]byte, 11)
	if err := device.Register(host); err != nil {
		log.Printf("copies will be slower: %v", err)
	}
	defer func() { _ = device.Unregister(host) }()
	if err := device.ToHost([]cuda.Copy{{Host: host[:6], Device: ptr}, {Host: host[6:], Device: ptr + 11}}); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, after %d syncs\n", host, device.Stats().Syncs)
	// Output: tensorferry, after 2 syncs
}
