package native_test

import (
	"errors"
	"log"

	"github.com/tensorferry/tensorferry/native"
)

// Some bytes go to GPU 0 and come back. On a host without a GPU, this says why
// there is none.
func Example() {
	gpu, err := native.Open(0)
	if err != nil {
		log.Printf("there is no GPU: %v", err)
		return
	}
	stream, err := gpu.NewStream()
	if err != nil {
		log.Fatal(err)
	}
	sent := []byte("tensorferry")
	ptr, err := gpu.Alloc(int64(len(sent)))
	if err != nil {
		log.Fatal(err)
	}

	var pass native.Pass
	pass.Add(sent, ptr, false)
	if _, err := gpu.Run(&pass, stream, native.ToDevice, false); err != nil {
		log.Fatal(err)
	}
	back := make([]byte, len(sent))
	pass.Add(back, ptr, false)
	if _, err := gpu.Run(&pass, stream, native.ToHost, false); err != nil {
		log.Fatal(err)
	}
	log.Printf("%s gave back %q", gpu.Name, back)

	if err := errors.Join(gpu.FreePass(&pass), gpu.Free(ptr), gpu.DestroyStream(stream), gpu.Close()); err != nil {
		log.Fatal(err)
	}
	// Output:
}
