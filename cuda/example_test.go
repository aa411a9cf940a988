package cuda_test

import (
	"fmt"
	"log"

	"github.com/tensorferry/tensorferry/cuda"
)

// The rows of one tensor touch on the device and on the host, so they move as
// one copy. A tensor from elsewhere on the device keeps its own.
func ExampleMerge() {
	host := make([]byte, 4096)
	for _, c := range cuda.Merge([]cuda.Copy{
		{Host: host[0:1024], Device: 0x10000},
		{Host: host[1024:2048], Device: 0x10400},
		{Host: host[2048:3072], Device: 0x10800},
		{Host: host[3072:4096], Device: 0x80000},
	}) {
		fmt.Printf("%d bytes at %#x\n", len(c.Host), c.Device)
	}
	// Output:
	// 3072 bytes at 0x10000
	// 1024 bytes at 0x80000
}

// The first two columns of a matrix of 3 by 8 floats lie in three runs.
func ExampleNewPattern() {
	p, err := cuda.NewPattern(4, []int64{3, 2}, []int64{8, 1})
	if err != nil {
		log.Fatal(err)
	}
	for r := range p.Size() / p.Run() {
		fmt.Printf("%d bytes at offset %d\n", p.Run(), p.Offset(r))
	}
	// Output:
	// 8 bytes at offset 0
	// 8 bytes at offset 32
	// 8 bytes at offset 64
}
