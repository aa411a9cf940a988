package e2e

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestACoordinatorThatIsStoppedWhileItStartsHasNotFailed(t *testing.T) {
	silentEtcd, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = silentEtcd.Close() }()
	p := newHost(t).start("coordinator --state state --listen 127.0.0.1:0 --etcd http://" + silentEtcd.Addr().String())
	conn, err := silentEtcd.Accept()
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	p.signal(syscall.SIGTERM)
	p.exits(0)
}
