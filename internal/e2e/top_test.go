package e2e

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestTopPrintsOneFrameWithoutATerminal(t *testing.T) {
	h := newHost(t)
	assert.Contains(t, h.run("top"), "No worker is running")
	send(t, h.worker("a").dial("writer"), message("a/inbox", 1, 8))
	assert.Regexp(t, `(?s)a +available +cpu +0 B/s.*a/inbox +1 `, h.run("top --interval 100ms"))
}

func TestTopLeavesTheTerminalAsItFoundIt(t *testing.T) {
	h := newHost(t)
	h.worker("a")
	tty, screen := terminal(t)
	modes := func() *unix.Termios {
		modes, err := unix.IoctlGetTermios(int(tty.Fd()), unix.TCGETS)
		require.NoError(t, err)
		return modes
	}
	before := modes()
	cmd := h.command("top")
	cmd.Env = append(cmd.Env, "TERM=xterm")
	cmd.Stdin, cmd.Stdout = tty, tty
	top := launch(t, cmd)
	screen.await(t, "available")
	assert.NotEqual(t, before, modes())

	top.signal(syscall.SIGTERM)
	top.exits(0)
	screen.await(t, "\x1b[?1049l") // the end of the alternate screen
	assert.Equal(t, before, modes())
}
