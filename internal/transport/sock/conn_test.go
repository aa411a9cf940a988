package sock

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// pair returns two connected ends, and fails the test if it leaks a descriptor.
func pair(t *testing.T) (a, b *Conn) {
	t.Helper()
	end := func(fd int) *Conn {
		file := os.NewFile(uintptr(fd), "socket")
		raw, err := net.FileConn(file)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		require.NoError(t, raw.SetDeadline(time.Now().Add(20*time.Second)))
		conn, err := New(raw.(*net.UnixConn))
		require.NoError(t, err)
		t.Cleanup(conn.Close)
		return conn
	}
	t.Cleanup(func() {
		require.Eventually(t, func() bool { return openMarks() == 0 }, 5*time.Second, time.Millisecond, "files are still open")
	})
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	return end(fds[0]), end(fds[1])
}

// mark returns a file that can be told by its size.
func mark(t *testing.T, size int) *os.File {
	fd, err := unix.MemfdCreate("mark", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	file := os.NewFile(uintptr(fd), "mark")
	t.Cleanup(func() { _ = file.Close() })
	require.NoError(t, file.Truncate(int64(size)))
	return file
}

func openMarks() (n int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); target == "/memfd:mark (deleted)" {
			n++
		}
	}
	return n
}

func framed(f wire.Frame, files byte) []byte {
	body := wire.Append(nil, f)
	return append(append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), files), body...)
}

func writeRaw(t *testing.T, c *Conn, data []byte, files ...*os.File) {
	t.Helper()
	var fds []int
	var rights []byte
	for _, file := range files {
		fds = append(fds, int(file.Fd()))
		rights = unix.UnixRights(fds...)
	}
	_, _, err := c.socket.(*net.UnixConn).WriteMsgUnix(data, rights, nil)
	require.NoError(t, err)
}

// expect reads a frame, which must come with marks of the given sizes.
func expect(t *testing.T, c *Conn, want wire.Frame, sizes ...int) {
	t.Helper()
	frame, files, err := c.Read()
	require.NoError(t, err)
	defer CloseFiles(files)
	require.True(t, bytes.Equal(wire.Append(nil, want), wire.Append(nil, frame)), "got another %s", wire.Name(frame))
	require.Len(t, files, len(sizes))
	for i, file := range files {
		info, err := file.Stat()
		require.NoError(t, err)
		require.EqualValues(t, sizes[i], info.Size())
		flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFD, 0)
		require.NoError(t, err)
		require.Equal(t, unix.FD_CLOEXEC, flags)
	}
}

func TestFilesStayWithTheirFramesHoweverTheStreamIsCut(t *testing.T) {
	plain, one, two := &wire.Commit{ID: 1}, &wire.Segment{ID: 2}, &wire.Segment{ID: 3}
	for cut := 1; cut < len(framed(one, 1)); cut++ {
		a, b := pair(t)
		files := []*os.File{mark(t, 1), mark(t, 2), mark(t, 3)}
		writeRaw(t, a, framed(plain, 0))
		writeRaw(t, a, framed(one, 1)[:cut], files[0])
		writeRaw(t, a, slices.Concat(framed(one, 1)[cut:], framed(plain, 0)))
		writeRaw(t, a, slices.Concat(framed(two, 2), framed(plain, 0)), files[1:]...)
		CloseFiles(files)
		expect(t, b, plain)
		expect(t, b, one, 1)
		expect(t, b, plain)
		expect(t, b, two, 2, 3)
		require.True(t, b.Buffered())
		expect(t, b, plain)
		require.False(t, b.Buffered())
	}
}

func TestFullSocketBlocksNobodyAndLosesNothing(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		a, b := pair(t)
		frame := func(i int) wire.Frame {
			return &wire.Reply{ID: uint64(i), Body: bytes.Repeat([]byte{byte(i)}, i*i*i)}
		}
		const count = 70
		for i := range count {
			file := mark(t, i)
			a.Queue(frame(i), file)
			require.NoError(t, file.Close())
			a.Post(&wire.Commit{ID: uint64(i)})
		}
		written := a.Backlog(1 << 20)
		require.NotNil(t, written)
		a.CloseWrite()
		a.Post(&wire.Leave{})
		for i := range count {
			expect(t, b, frame(i), i)
			expect(t, b, &wire.Commit{ID: uint64(i)})
		}
		<-written
		_, _, err := b.Read()
		require.Equal(t, io.EOF, err)

		b.Post(&wire.Leave{})
		expect(t, a, &wire.Leave{})
	})
}

func TestEitherEndsCloseEndsABacklogAndClosesItsFiles(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		for closed, name := range []string{"writer", "reader"} {
			t.Run(name, func(t *testing.T) {
				a, b := pair(t)
				a.Post(&wire.Reply{Body: make([]byte, 4<<20)})
				a.Queue(&wire.Segment{}, mark(t, 0))
				written := a.Backlog(0)
				[]*Conn{a, b}[closed].Close()
				<-written
			})
		}
	})
}

func TestLastFramesComeBeforeAReset(t *testing.T) {
	a, b := pair(t)
	b.Post(&wire.Recall{}) // never read
	a.Post(&wire.Leave{})
	writeRaw(t, a, framed(&wire.Segment{}, 1)[:3], mark(t, 0))
	a.Close()
	expect(t, b, &wire.Leave{})
	_, _, err := b.Read()
	require.Equal(t, io.EOF, err)
}

func TestBadHeadersAreRefused(t *testing.T) {
	for cause, data := range map[string][]byte{
		"a frame of 4294967295 bytes": {0xff, 0xff, 0xff, 0xff, 0},
		"and 65 files":                framed(&wire.Leave{}, wire.MaxFiles+1),
		"but 0 came":                  framed(&wire.Leave{}, 1),
		"stray bytes":                 {3, 0, 0, 0, 0, 0x91, 4, 0},
		"malformed":                   {0, 0, 0, 0, 0},
	} {
		a, b := pair(t)
		writeRaw(t, a, data)
		_, _, err := b.Read()
		require.ErrorIs(t, err, wire.Invalid)
		require.ErrorContains(t, err, cause)
	}
}

func TestLengthAloneAllocatesNothing(t *testing.T) {
	a, b := pair(t)
	writeRaw(t, a, append(binary.LittleEndian.AppendUint32(nil, wire.MaxFrame), 0, 0x91))
	a.Close()
	_, _, err := b.Read()
	require.Equal(t, io.EOF, err)
	require.Equal(t, readBuffer, len(b.buf))
}

func TestFilesThatNoFrameTakesAreBounded(t *testing.T) {
	a, b := pair(t)
	files := slices.Repeat([]*os.File{mark(t, 0)}, wire.MaxFiles)
	for range 3 {
		writeRaw(t, a, framed(&wire.Leave{}, 0), files...)
	}
	expect(t, b, &wire.Leave{})
	expect(t, b, &wire.Leave{})
	_, _, err := b.Read()
	require.ErrorContains(t, err, "that no frame takes")
}

func TestRunningOutOfDescriptorsNamesTheLimit(t *testing.T) {
	a, b := pair(t)
	file := mark(t, 0)
	writeRaw(t, a, framed(&wire.Segment{}, 1), file)

	const lowered = 3
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: lowered, Max: limit.Max}))
	_, _, err := b.Read()
	b.Queue(&wire.Segment{}, file)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))

	want := "ulimit -n, is " + strconv.Itoa(lowered)
	require.ErrorContains(t, err, want)
	b.Flush()
	frame, _, err := a.Read()
	require.NoError(t, err)
	require.ErrorContains(t, frame.(*wire.Bye).Error, want)
}
