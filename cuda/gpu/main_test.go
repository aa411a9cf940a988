package gpu

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// CUresults that tests inject.
const (
	invalidValue   = 1
	outOfMemory    = 2
	illegalAddress = 700
	notSupported   = 801
)

func openDevice(t *testing.T) *Device {
	t.Helper()
	d, err := Open(0)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

// mapped returns shared memory like an arena's.
func mapped(t *testing.T, size int) []byte {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	require.NoError(t, unix.Close(fd))
	t.Cleanup(func() { require.NoError(t, unix.Munmap(mem)) })
	return mem
}

func pinned(t *testing.T, d *Device, size int) []byte {
	t.Helper()
	mem := mapped(t, size)
	require.NoError(t, d.Register(mem))
	t.Cleanup(func() { require.NoError(t, d.Unregister(mem)) })
	return mem
}

func alloc(t *testing.T, d *Device, size int) cuda.Ptr {
	t.Helper()
	ptr, err := d.Alloc(int64(size))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Free(ptr)) })
	return ptr
}

func random(size int) []byte {
	var seed [32]byte
	for i := range seed {
		seed[i] = byte(rand.Uint32())
	}
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(data)
	return data
}

// upload returns new device memory that holds data.
func upload(t *testing.T, d *Device, data []byte) cuda.Ptr {
	t.Helper()
	ptr := alloc(t, d, len(data))
	require.NoError(t, d.ToDevice([]cuda.Copy{{Host: data, Device: ptr}}))
	return ptr
}

// strided pairs the pieces of host with device memory, one every stride bytes.
func strided(host []byte, size int, device cuda.Ptr, stride int) []cuda.Copy {
	copies := make([]cuda.Copy, len(host)/size)
	for i := range copies {
		copies[i] = cuda.Copy{Host: host[i*size : (i+1)*size], Device: device + cuda.Ptr(i*stride)}
	}
	return copies
}

// gather returns what strided copies should bring from a device that holds data.
func gather(data []byte, size, stride int) (out []byte) {
	for i := 0; i < len(data); i += stride {
		out = append(out, data[i:i+size]...)
	}
	return out
}

// cost runs a pass and returns what it added to the device's counters.
func cost(t *testing.T, d *Device, pass func([]cuda.Copy) error, copies []cuda.Copy) cuda.Stats {
	t.Helper()
	before := d.Stats()
	require.NoError(t, pass(copies))
	after := d.Stats()
	return cuda.Stats{Syncs: after.Syncs - before.Syncs, Copies: after.Copies - before.Copies, Bytes: after.Bytes - before.Bytes}
}

// sameBytes is require.Equal without megabytes of output.
func sameBytes(t *testing.T, want, got []byte) {
	t.Helper()
	if bytes.Equal(want, got) {
		return
	}
	require.Equal(t, len(want), len(got), "length")
	for i := range want {
		if want[i] != got[i] {
			t.Fatalf("byte %d of %d is %#x, not %#x", i, len(want), got[i], want[i])
		}
	}
}
