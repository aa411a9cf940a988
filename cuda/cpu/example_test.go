package cpu_test

import (
	"fmt"
	"log"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
)

// Two pieces of the device's memory come back in one pass.
func Example() {
	var device cpu.Device
	defer func() { _ = device.Close() }()

	const text = "tensors by ferry"
	ptr, err := device.Alloc(int64(len(text)))
	if err != nil {
		log.Fatal(err)
	}
	if err := device.ToDevice([]cuda.Copy{{Host: []byte(text), Device: ptr}}); err != nil {
		log.Fatal(err)
	}
	host := make([]byte, 11)
	if err := device.ToHost([]cuda.Copy{{Host: host[:6], Device: ptr}, {Host: host[6:], Device: ptr + 11}}); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, after %d syncs\n", host, device.Stats().Syncs)
	// Output: tensorferry, after 2 syncs
}

func ExampleCopy() {
	packed := make([]byte, 11)
	cpu.Copy([]cpu.Move{{Dst: packed, Src: []byte("tensor")}, {Dst: packed[6:], Src: []byte("ferry")}})
	fmt.Printf("%s\n", packed)
	// Output: tensorferry
}
