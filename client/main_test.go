//go:build cgo

package client_test

import (
	"log"
	"log/slog"
	"os"
	"testing"

	"github.com/tensorferry/tensorferry/worker"
)

// TestMain runs the workers that the examples need.
func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tensorferry-examples")
	if err == nil {
		err = os.Setenv("TENSORFERRY_DIR", dir)
	}
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	for _, name := range []string{"a", "b"} {
		w, err := worker.Start(worker.Config{Name: name, Device: "cpu", Arena: 8 << 20, Log: slog.New(slog.DiscardHandler)})
		if err != nil {
			log.Fatal(err)
		}
		defer func() { _ = w.Close() }()
	}
	m.Run()
}
