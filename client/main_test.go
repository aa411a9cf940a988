//go:build cgo

package client_test

import (
	"flag"
	"log"
	"log/slog"
	"os"
	"runtime"
	"strconv"
	"testing"

	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/worker"
)

var thorough = flag.Bool("thorough", false, "take more turns")

// TestMain runs the workers that the examples need.
func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tensorferry-examples")
	if err == nil {
		err = os.Setenv("TENSORFERRY_DIR", dir)
	}
	if err != nil {
		log.Fatal(err)
	}
	defer func() {
		_ = os.RemoveAll(dir)
		if err := goleak.Find(); err != nil {
			log.Fatal(err)
		}
	}()
	for _, name := range []string{"a", "b"} {
		w, err := worker.Start(worker.Config{Name: name, Device: "cpu", Arena: 8 << 20, Log: slog.New(slog.DiscardHandler)})
		if err != nil {
			log.Fatal(err)
		}
		defer func() { _ = w.Close() }()
	}
	// The tests mostly wait, so more of them than there are cores may run.
	_ = flag.Set("test.parallel", strconv.Itoa(max(4, runtime.NumCPU())))
	m.Run()
}
