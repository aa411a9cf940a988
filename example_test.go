package tensorferry_test

import (
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry"
)

func ExampleVersion() {
	fmt.Println(strings.Count(tensorferry.Version(), "."), "dots, as in 1.2.3")
	// Output: 2 dots, as in 1.2.3
}
