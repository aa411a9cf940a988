package bench_test

import (
	"encoding/json"
	"fmt"
	"log"
	"strings"

	"github.com/tensorferry/tensorferry/bench"
)

// A report that `tensorferry bench --json` has printed can be read back, and plotted.
func ExampleReport_WriteSVG() {
	var report bench.Report
	if err := json.Unmarshal([]byte(`{"results": [{"path": "stage", "tensors": 32, "bytes": 33554432}]}`), &report); err != nil {
		log.Fatal(err)
	}
	report.Results[0].GBps, report.Results[0].CeilingGBps = 9, 10
	var plot strings.Builder
	if err := report.WriteSVG(&plot); err != nil {
		log.Fatal(err)
	}
	fmt.Println(strings.Count(plot.String(), "<polyline"), "curves")
	// Output: 2 curves
}
