package fake_test

import (
	"fmt"
	"log"
	"os"

	"github.com/tensorferry/tensorferry/native/fake"
)

// A process that has this folder in LD_LIBRARY_PATH finds a GPU with a driver
// for CUDA 12.4. A Go test calls [fake.Rerun] or [fake.Env], which do this for it.
func ExampleBuild() {
	dir, err := os.MkdirTemp("", "fake-cuda")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := fake.Build(dir, fake.CUDA12_4); err != nil {
		log.Fatal(err)
	}
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		fmt.Println(file.Name())
	}
	// Output: libcuda.so.1
}
