package shm

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func createSpill(t *testing.T, dir string, size int64) *Segment {
	t.Helper()
	s, err := CreateSpill(dir, size)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func assertEmpty(t *testing.T, dir string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, entries)
}

func TestSpillIsAllocatedAndUnnamed(t *testing.T) {
	const size = 17*mib + 1
	dir := t.TempDir()
	s := createSpill(t, dir, size)
	assertEmpty(t, dir)
	assert.GreaterOrEqual(t, allocated(t, s.File(true)), int64(size))

	writer := view(t, s, true)
	if !inMemory(s.File(true)) {
		resident, _ := smaps(t, writer.Bytes())
		assert.Zero(t, resident, "mapping must not read or dirty the file")
	}
	writer.Bytes()[size-1] = 9
	assert.EqualValues(t, 9, view(t, s, false).Bytes()[size-1])
}

func TestSpillFallbacks(t *testing.T) {
	const size = mib + 7
	dir := t.TempDir()
	f, err := createAndUnlink(dir)
	require.NoError(t, err)
	assertEmpty(t, dir)
	require.NoError(t, writeZeros(f, size))
	info, err := f.Stat()
	require.NoError(t, err)
	assert.EqualValues(t, size, info.Size())

	s, err := adopt(f, size)
	require.NoError(t, err)
	assert.NoError(t, s.Close())
}

func TestSpillErrors(t *testing.T) {
	dir := t.TempDir()
	_, err := CreateSpill(dir, 1<<60)
	require.ErrorIs(t, err, unix.ENOSPC)
	assert.Regexp(t, `1\.0 EiB in .*\(.*B free\)`, err.Error())
	assertEmpty(t, dir)

	_, err = CreateSpill(filepath.Join(dir, "missing"), mib)
	assert.ErrorIs(t, err, os.ErrNotExist)
}
