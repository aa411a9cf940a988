package peer

import (
	"testing"

	"github.com/pebbe/zmq4"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAMeshHasSocketsForMoreThanAThousandLinks(t *testing.T) {
	const links = 1100
	var files unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	if files.Cur < 2*links {
		t.Skip("ulimit -n is too low")
	}
	a := start(t, newDir(t), "a", 1)
	for range links {
		dealer, err := a.socket(zmq4.DEALER)
		require.NoError(t, err)
		defer func() { _ = dealer.Close() }()
	}
}
