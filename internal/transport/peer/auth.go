package peer

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/members"
)

// The ZAP domains of the two ROUTERs.
const (
	hostDomain = "host"
	poolDomain = "pool"
)

// startAuthenticator starts to answer ZeroMQ's questions whether to admit a connection. It must precede every ROUTER.
func (m *Mesh) startAuthenticator() error {
	handler, err := m.socket(zmq4.REP)
	if err != nil {
		return err
	}
	if err := handler.Bind("inproc://zeromq.zap.01"); err != nil {
		return errors.Join(err, handler.Close())
	}
	m.receiving.Go(func() {
		defer func() { _ = handler.Close() }()
		for {
			request, err := handler.RecvMessage(0)
			if err != nil {
				return
			}
			status, name := m.identify(request)
			_, _ = handler.SendMessage(request[0], request[1], status, "", name, "")
		}
	})
	return nil
}

// identify admits only this Unix user, and to the pool's ROUTER only a member's key, whose name it returns.
func (m *Mesh) identify(request []string) (status, name string) {
	const admitted, refused = "200", "400"
	const domain, address, mechanism, credential = 2, 3, 5, 6 // the frames of a request
	if !isOwnUser(request[address]) {
		m.log.Warn("refused a ZeroMQ connection of another Unix user", "host_uid_gid_pid", request[address])
		return refused, ""
	}
	if request[domain] == hostDomain {
		return admitted, ""
	}
	pool := m.pool.Load()
	if pool == nil || request[mechanism] != "CURVE" || len(request) <= credential {
		return refused, ""
	}
	key := zmq4.Z85encode(request[credential])
	if member := pool.find(func(w *members.Worker) bool { return w.Curve == key }); member != nil {
		return admitted, member.Name
	}
	return refused, ""
}

// isOwnUser reads the address that ZeroMQ gives the other end of a Unix socket: HOST:UID:GID:PID, from SO_PEERCRED.
func isOwnUser(address string) bool {
	parts := strings.Split(address, ":")
	return len(parts) >= 4 && parts[len(parts)-3] == strconv.Itoa(os.Geteuid())
}
