package e2e

import (
	"fmt"
	"io/fs"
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

	"github.com/tensorferry/tensorferry/internal/wire"
)

// pathsVariable makes the test below the other user, who tries these paths.
const pathsVariable = "TENSORFERRY_TEST_PATHS"

// accessible returns the paths that give this process anything: a file its
// content, and a socket an answer to a greeting.
func accessible(paths []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		if file, err := os.Open(path); err == nil {
			return file.Close() != nil
		}
		conn, err := net.Dial("unix", path)
		if err != nil {
			return true
		}
		defer func() { _ = conn.Close() }()
		greeting := []byte("{}\n")
		if filepath.Base(path) == "a.sock" {
			greeting = framed(wire.Append(nil, &wire.Hello{Version: wire.Version, Name: "other"}))
		} else if filepath.Ext(path) != ".sock" {
			greeting = nil // ZeroMQ speaks first
		}
		_ = conn.SetDeadline(time.Now().Add(waitLimit))
		_, _ = conn.Write(greeting)
		n, _ := conn.Read(make([]byte, 1))
		return n == 0
	})
}

func TestAnotherUserGetsNothing(t *testing.T) {
	const nobody = 65534
	if paths := os.Getenv(pathsVariable); paths != "" {
		for _, path := range accessible(strings.Split(paths, "\n")) {
			fmt.Println("got", path)
		}
		return
	} else if os.Geteuid() != 0 {
		t.Skip("only root can start a process as another user")
	}
	// The folders are as mkdir leaves them, so that whatever protects them is the product's doing.
	h := newHost(t)
	h.dir = h.path("run")
	for _, folder := range []string{filepath.Dir(h.folder), h.folder, h.dir, h.path("state"), h.path("state-a")} {
		require.NoError(t, os.MkdirAll(folder, 0o755))
		require.NoError(t, os.Chmod(folder, 0o755))
	}
	public := h.path("public")
	h.write("public", nil)
	require.NoError(t, os.Chmod(public, 0o644))
	a := h.member("a", newPool(h, anyPort, "").token(""))
	c := a.dial("owner")
	send(t, c, message("a/inbox", 1, kib))

	var paths []string
	require.NoError(t, filepath.WalkDir(h.folder, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Ext(path) != ".tmp" { // etcd renames those
			paths = append(paths, path)
		}
		return err
	}))
	require.Subset(t, paths, []string{h.path("run/a.sock"), h.path("run/a.zmq"), h.path("state-a/credential.json"), h.path("state/etcd/member/snap/db")})
	require.Equal(t, paths, accessible(paths), "the owner gets something from each")
	requireOnlyPublic := func(paths ...string) {
		t.Helper()
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		cmd.Dir, cmd.Env = h.folder, []string{pathsVariable + "=" + strings.Join(paths, "\n")}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		output, err := cmd.Output()
		require.NoError(t, err, "%s", output)
		require.Equal(t, "got "+public+"\nPASS\n", string(output))
	}
	requireOnlyPublic(paths...)

	// With the permissions out of the way, each socket that answers checks the user itself.
	sockets := slices.DeleteFunc(paths, func(path string) bool { return filepath.Ext(path) != ".sock" })
	require.Len(t, sockets, 2)
	for _, path := range append(sockets, h.dir) {
		require.NoError(t, os.Chmod(path, 0o777))
	}
	requireOnlyPublic(append(sockets, public)...)
	a.stderr.await(t, "runs as user 65534")
	consume(t, c, "inbox", 1)
}
