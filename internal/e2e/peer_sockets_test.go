package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestNoSocketIsAbstract(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	own := slices.Concat(openFiles(p.join("a").pid()), openFiles(p.coordinator.pid()))
	table, err := os.ReadFile("/proc/net/unix")
	require.NoError(t, err)
	named := 0
	for line := range strings.Lines(string(table)) {
		columns := strings.Fields(line)
		if len(columns) >= 8 && slices.Contains(own, "socket:["+columns[6]+"]") {
			require.NotEqual(t, "@", columns[7][:1], "socket %s has no permissions", columns[7])
			named++
		}
	}
	require.NotZero(t, named)
}

// admitsDealer greets a ROUTER as a DEALER, in ZMTP 3, and reports whether the answer is READY.
func admitsDealer(t *testing.T, path string) bool {
	conn, err := net.Dial("unix", path)
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(t, conn.SetDeadline(time.Now().Add(waitLimit)))
	greeting := make([]byte, 64)
	copy(greeting, "\xff\x00\x00\x00\x00\x00\x00\x00\x00\x7f\x03\x00NULL")
	_, err = conn.Write(append(greeting, "\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"...))
	require.NoError(t, err)
	answer := make([]byte, 64+8)
	_, _ = io.ReadFull(conn, answer)
	return bytes.HasSuffix(answer, []byte("READY"))
}

func TestThePeersSocketChecksTheUser(t *testing.T) {
	const nobody = 65534
	path := os.Getenv(pathsVariable)
	if path != "" {
		fmt.Println("admitted:", admitsDealer(t, path))
		return
	}
	if os.Geteuid() != 0 {
		t.Skip("only root can start a process as another user")
	}
	h := newHost(t)
	h.worker("a")
	path = filepath.Join(h.dir, "a.zmq")
	require.True(t, admitsDealer(t, path))

	for _, opened := range []string{filepath.Dir(h.dir), h.dir, path} {
		require.NoError(t, os.Chmod(opened, 0o777))
	}
	other := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	other.Dir, other.Env = h.dir, []string{pathsVariable + "=" + path}
	other.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	output, err := other.Output()
	require.NoError(t, err, "%s", output)
	require.Equal(t, "admitted: false\nPASS\n", string(output))
}
