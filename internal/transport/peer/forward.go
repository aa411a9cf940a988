package peer

import (
	"bytes"
	"io"
	"net"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
)

const (
	// maxHandshake is what a connection may send before it is admitted. ZeroMQ itself would buffer a whole frame.
	maxHandshake = 4096
	greetingSize = 64 // of ZMTP 3
)

// forward passes a ZeroMQ connection on to the ROUTER at inner, and calls admitted once that knows its key.
func (m *Mesh) forward(conn net.Conn, inner string, admitted func() bool) {
	router, err := m.dialRouter(inner)
	if err != nil {
		return
	}
	defer func() { _ = router.Close() }()
	verdict := make(chan bool, 1)
	m.running.Go(func() {
		ready := relayHandshake(conn, router) && admitted()
		verdict <- ready
		if ready {
			_ = conn.SetDeadline(time.Time{})
			_ = router.SetDeadline(time.Time{})
			_, _ = io.Copy(conn, router)
		}
		_ = conn.Close()
	})
	if _, err := io.CopyN(router, conn, maxHandshake); err == nil && <-verdict {
		_, _ = io.Copy(router, conn)
	}
}

// dialRouter returns once ZeroMQ has accepted. That aborts the process if it finds
// no descriptor, so one connection at a time goes from the check to there.
func (m *Mesh) dialRouter(inner string) (net.Conn, error) {
	m.dialingRouter.Lock()
	defer m.dialingRouter.Unlock()
	if err := sock.CheckSpareFiles(); err != nil {
		return nil, err
	}
	router, err := net.Dial("unix", inner)
	if err != nil {
		return nil, err
	}
	router, _, err = peek(router)
	if err != nil {
		_ = router.Close()
		return nil, err
	}
	return router, nil
}

// relayHandshake copies the ROUTER's greeting and commands, and reports whether
// they ended in READY. Each is short, and so begins with its flags and one byte of size.
func relayHandshake(to io.Writer, router io.Reader) bool {
	if _, err := io.CopyN(to, router, greetingSize); err != nil {
		return false
	}
	passed := io.TeeReader(router, to)
	for {
		var header [2]byte
		if _, err := io.ReadFull(passed, header[:]); err != nil {
			return false
		}
		command := make([]byte, header[1])
		if _, err := io.ReadFull(passed, command); err != nil {
			return false
		} else if bytes.HasPrefix(command, []byte("\x05READY")) {
			return true
		}
	}
}
