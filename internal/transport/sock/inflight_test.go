package sock

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// inChild runs the test again in a process of its own, as a user whom the kernel's limits bind.
func inChild(t *testing.T) bool {
	const variable, user = "TENSORFERRY_TEST_CHILD", 65533
	if os.Getenv(variable) != "" {
		return true
	}
	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Dir, child.Env = "/", []string{variable + "=1"}
	if os.Geteuid() == 0 {
		child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	}
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return false
}

func TestAFileWaitsWhileTooManyAreInFlight(t *testing.T) {
	if !inChild(t) {
		return
	}
	const limit = 100
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}))
	file := mark(t, 1)
	defer func() { _ = file.Close() }()
	toStalled, stalled := pair(t)
	// Each file that is queued behind the one that waits would take one of the few descriptors.
	for i := 0; i < 2*limit && toStalled.Backlog(-1) == nil; i++ {
		toStalled.Queue(&wire.Segment{}, file)
		toStalled.Flush()
	}
	a, b := pair(t)
	a.Queue(&wire.Segment{}, file)
	a.Post(&wire.Bye{})
	require.Eventually(t, func() bool { return WaitingFiles() == 2 }, 20*time.Second, time.Millisecond)

	stalled.Close()
	_, files, err := b.Read()
	require.NoError(t, err)
	require.Len(t, files, 1)
	CloseFiles(files)
	next, _, err := b.Read()
	require.NoError(t, err)
	require.IsType(t, &wire.Bye{}, next)
	require.Eventually(t, func() bool { return WaitingFiles() == 0 }, 20*time.Second, time.Millisecond)
}
