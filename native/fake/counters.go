package fake

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

const countersVariable = "FAKE_CUDA_COUNTERS"

// The layout of struct counter in src/core.c: a name, then a count.
const (
	nameSize   = 56
	recordSize = nameSize + 8
)

// Counters counts the driver calls of every process that is given it. It can
// be read while they run and after they have ended, however they ended.
type Counters struct {
	t    testing.TB
	path string
}

// NewCounters returns counters at zero, for Options.
func NewCounters(t testing.TB) *Counters {
	return &Counters{t: t, path: filepath.Join(t.TempDir(), "cuda-calls")}
}

// Calls returns how often the exact symbol was called, failures included. A
// symbol that no flavour has fails the test.
func (c *Counters) Calls(symbol string) int {
	c.t.Helper()
	data, err := os.ReadFile(c.path)
	if !errors.Is(err, fs.ErrNotExist) {
		require.NoError(c.t, err)
	}
	if len(data) == 0 || data[0] == 0 {
		return 0 // no process has loaded the fake yet
	}
	for record := range slices.Chunk(data, recordSize) {
		if string(bytes.TrimRight(record[:nameSize], "\x00")) == symbol {
			return int(binary.NativeEndian.Uint64(record[nameSize:]))
		}
	}
	c.t.Fatalf("the fake driver has no symbol %s", symbol)
	return 0
}

// Calls is Counters.Calls for the process that Rerun started.
func Calls(t testing.TB, symbol string) int {
	t.Helper()
	path := os.Getenv(countersVariable)
	require.NotEmpty(t, path, "this process does not run on the fake driver")
	return (&Counters{t: t, path: path}).Calls(symbol)
}
