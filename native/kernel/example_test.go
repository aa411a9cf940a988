package kernel_test

import (
	"fmt"
	"regexp"

	"github.com/tensorferry/tensorferry/native/kernel"
)

// These are the names to give cuModuleGetFunction, once the PTX is loaded.
func Example() {
	for _, entry := range regexp.MustCompile(`\.entry (\w+)`).FindAllStringSubmatch(kernel.PTX, -1) {
		fmt.Println(entry[1])
	}
	// Output:
	// tf_gather
	// tf_scatter
}
