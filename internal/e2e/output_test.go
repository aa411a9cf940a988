package e2e

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAFailedWriteRequeuesThePassAndKeepsTheOldFile(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("writer")
	receipt := submit(t, c, message("a/x", 1, mib, mib))
	send(t, c, message("a/x", 2, 8))
	h.write("out", []byte("old"))
	const get = "get --worker a --channel x -o"

	h.start(get, "/dev/full").exits(1).complains("no space left", "back in a/x")
	h.start(get, "two.npy").exits(1).complains("holds one tensor", "back in a/x")
	limited := h.program("sh", "-c", `ulimit -f 64; exec "$0" `+get+" out", h.binary)
	launch(t, limited).exits(1).complains("file too large", "back in a/x")

	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, reader.Close())
	piped := h.command(get, "-")
	piped.Stdout = writer
	launch(t, piped).exits(1).complains("broken pipe", "back in a/x")
	require.NoError(t, writer.Close())

	assert.Equal(t, []string{"out"}, list(t, h.folder))
	assert.Equal(t, "old", string(h.read("out")))
	h.run(get, "out")
	assert.True(t, string(numberedFile(t, 1, mib, mib)) == string(h.read("out")))
	assert.NoError(t, receipt.Done(soon(t)))
}

func TestAnInterruptedGetLeavesNoFile(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	get := h.start("get --worker a --channel x -o out --timeout 0")
	a.awaitChannel("x", 0, 1)
	assert.NoFileExists(t, h.path("out"))
	get.signal(syscall.SIGINT)
	get.exits(1).complains("interrupted")
	assert.Empty(t, list(t, h.folder))
	awaitEmpty(a)
}

// terminal returns a pseudo-terminal, and what is written to it.
func terminal(t *testing.T) (*os.File, *transcript) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("there are no pseudo-terminals:", err)
	}
	require.NoError(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	screen := new(transcript)
	go func() {
		_, _ = io.Copy(screen, master) // until the last slave is closed
		_ = master.Close()
	}()
	t.Cleanup(func() { _ = slave.Close() })
	return slave, screen
}

func TestALongPutShowsProgressOnlyOnATerminal(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	send(t, a.dial("writer"), keyed("hog", 1, 8*mib))
	h.write("in", numberedFile(t, 2, mib))
	quiet := h.start("put in --worker a --to a/x")
	a.awaitWaitingSends(1)

	tty, screen := terminal(t)
	cmd := h.command("put in --worker a --to a/x")
	cmd.Stderr = tty
	put := launch(t, cmd)
	screen.await(t, "sending")
	h.run("drop a/hog")
	assert.Equal(t, "sent 1 tensor (1.0 MiB) to a/x\n", put.exits(0).stdout.String())
	assert.Empty(t, quiet.exits(0).stderr.String())
}

func TestALongGetShowsProgressWithinOneTensor(t *testing.T) {
	h := newHost(t)
	send(t, h.worker("a").dial("writer"), message("a/x", 1, 8*mib))
	tty, screen := terminal(t)
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer func() { _ = reader.Close() }()
	cmd := h.command("get --worker a --channel x -o -")
	cmd.Stdout, cmd.Stderr = writer, tty
	get := launch(t, cmd)
	require.NoError(t, writer.Close())

	partway := regexp.MustCompile(`writing +[1-8]\d%`)
	for !partway.MatchString(screen.String()) {
		_, err := io.CopyN(io.Discard, reader, 512*kib)
		require.NoError(t, err, "the output ended, and the terminal shows %q", screen)
		time.Sleep(100 * time.Millisecond)
	}
	_, err = io.Copy(io.Discard, reader)
	require.NoError(t, err)
	get.exits(0)
}
