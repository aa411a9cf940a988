package shm

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const mib = 1 << 20

func create(t *testing.T, size int64) *Segment {
	t.Helper()
	s, err := Create(t.Name(), size)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func view(t *testing.T, s *Segment, writable bool) *Mapping {
	t.Helper()
	m, err := Map(s.File(writable), s.Size(), writable)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

// allocated returns the bytes of memory or disk behind f.
func allocated(t *testing.T, f *os.File) int64 {
	t.Helper()
	var st unix.Stat_t
	require.NoError(t, unix.Fstat(int(f.Fd()), &st))
	return st.Blocks * 512
}

// smaps returns the kernel's account of the mapping that starts at b.
func smaps(t *testing.T, b []byte) (resident int64, flags []string) {
	t.Helper()
	all, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	_, entry, found := strings.Cut("\n"+string(all), "\n"+strings.TrimPrefix(fmt.Sprintf("%p-", b), "0x"))
	require.True(t, found)
	kib, found := field(entry, "Rss:")
	require.True(t, found)
	_, line, _ := strings.Cut(entry, "VmFlags:")
	line, _, _ = strings.Cut(line, "\n")
	return kib << 10, strings.Fields(line)
}

func descriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestCreateCommitsEveryPage(t *testing.T) {
	const size = 2*populateStep + 100
	s := create(t, size)
	assert.Len(t, s.Bytes(), size)
	assert.GreaterOrEqual(t, allocated(t, s.File(true)), int64(size))
	resident, flags := smaps(t, s.Bytes())
	assert.GreaterOrEqual(t, resident, int64(size))
	assert.Contains(t, flags, "dc", "not copied on fork")
}

func TestFallbacksForOldKernels(t *testing.T) {
	const size = mib + 1
	f, err := sealedMemfd("old", size)
	require.NoError(t, err)
	s, err := adopt(f, size)
	require.NoError(t, err)
	defer func() { assert.NoError(t, s.Close()) }()

	require.NoError(t, commitByTouch(f, 0, s.Bytes()))
	resident, _ := smaps(t, s.Bytes())
	assert.GreaterOrEqual(t, resident, int64(size))

	m := view(t, s, false)
	touch(m.Bytes())
	resident, _ = smaps(t, m.Bytes())
	assert.GreaterOrEqual(t, resident, int64(size))
}

func TestCreateRefuses(t *testing.T) {
	for _, size := range []int64{0, -1} {
		_, err := Create("bad", size)
		assert.ErrorContains(t, err, "invalid segment size")
	}
	_, err := Create("huge", 1<<60)
	require.ErrorIs(t, err, ErrNoMemory)
	assert.ErrorContains(t, err, "need 1.0 EiB")
}

func TestLongNameIsCut(t *testing.T) {
	s, err := Create(strings.Repeat("n", 1000), 1)
	require.NoError(t, err)
	assert.NoError(t, s.Close())
}

func TestSeals(t *testing.T) {
	f := create(t, mib).File(true)
	assert.ErrorIs(t, f.Truncate(0), unix.EPERM)
	assert.ErrorIs(t, f.Truncate(2*mib), unix.EPERM)
	_, err := unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE)
	assert.ErrorIs(t, err, unix.EPERM)
}

func TestDescriptors(t *testing.T) {
	for name, s := range map[string]*Segment{"memory": create(t, mib), "spill": createSpill(t, t.TempDir(), mib)} {
		t.Run(name, func(t *testing.T) {
			for _, writable := range []bool{false, true} {
				flags, err := unix.FcntlInt(s.File(writable).Fd(), unix.F_GETFD, 0)
				require.NoError(t, err)
				assert.NotZero(t, flags&unix.FD_CLOEXEC)
			}
			_, err := Map(s.File(false), mib, true)
			assert.ErrorIs(t, err, unix.EACCES)
			_, err = s.File(false).WriteAt([]byte{1}, 0)
			assert.ErrorIs(t, err, unix.EBADF)
			assert.ErrorIs(t, unix.Mprotect(view(t, s, false).Bytes(), unix.PROT_WRITE), unix.EACCES)
		})
	}
}

func TestMappingsShareBytes(t *testing.T) {
	s := create(t, mib)
	writer, reader := view(t, s, true), view(t, s, false)

	resident, flags := smaps(t, writer.Bytes())
	assert.EqualValues(t, mib, resident)
	assert.Contains(t, flags, "dc")
	resident, flags = smaps(t, reader.Bytes())
	assert.Zero(t, resident)
	assert.NotContains(t, flags, "dc")

	copy(writer.Bytes()[mib-5:], "hello")
	assert.Equal(t, "hello", string(reader.Bytes()[mib-5:]))
	assert.Equal(t, "hello", string(s.Bytes()[mib-5:]))
}

func TestMapChecksSize(t *testing.T) {
	s := create(t, 100)
	_, err := Map(s.File(false), 101, false)
	assert.ErrorContains(t, err, "101 bytes of a file that has 100")
	_, err = Map(s.File(false), -1, false)
	assert.ErrorContains(t, err, "invalid segment size")
}

func TestPunchFreesPagesThatOthersMap(t *testing.T) {
	s := create(t, mib+100)
	other := view(t, s, true)
	copy(other.Bytes(), bytes.Repeat([]byte{7}, mib))
	require.NoError(t, s.Punch())
	assert.Zero(t, allocated(t, s.File(true)))
	assert.Zero(t, other.Bytes()[0])
}

func TestCloseLeavesReadersTheirBytes(t *testing.T) {
	create(t, 1) // lets the runtime open its poller first
	before := descriptors(t)
	s := create(t, mib)
	reader := view(t, s, false)
	copy(s.Bytes(), "kept")
	require.NoError(t, s.Close())
	assert.Equal(t, "kept", string(reader.Bytes()[:4]))
	assert.Equal(t, before, descriptors(t))
	assert.Nil(t, s.Bytes())
}
