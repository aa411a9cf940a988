package shm_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/tensorferry/tensorferry/shm"
)

func Example() {
	segment, err := shm.Create("example", 1<<20)
	if err != nil {
		log.Fatal(err)
	}
	copy(segment.Bytes(), "written once")

	// Another process would receive this descriptor over a Unix socket.
	view, err := shm.Map(segment.File(false), segment.Size(), false)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", view.Bytes()[:12])

	if err := errors.Join(view.Close(), segment.Close()); err != nil {
		log.Fatal(err)
	}
	// Output: written once
}
