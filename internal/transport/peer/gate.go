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

// openGate starts to answer ZeroMQ's questions whether to admit a connection. It must precede every ROUTER.
func (m *Mesh) openGate() error {
	gate, err := m.socket(zmq4.REP)
	if err != nil {
		return err
	}
	err = gate.Bind("inproc://zeromq.zap.01")
	if err != nil {
		return errors.Join(err, gate.Close())
	}
	m.receiving.Go(func() {
		defer func() { _ = gate.Close() }()
		for {
			request, err := gate.RecvMessage(0)
			if err != nil {
				return
			}
			status := "400"
			name, admitted := m.identify(request)
			if admitted {
				status = "200"
			}
			_, _ = gate.SendMessage(request[0], request[1], status, "", name, "")
		}
	})
	return nil
}

// identify admits only this Unix user, and to the pool's ROUTER only a member's key, whose name it returns.
func (m *Mesh) identify(request []string) (name string, admitted bool) {
	const domain, address, mechanism, credential = 2, 3, 5, 6 // the frames of a request
	if !isOwnUser(request[address]) {
		m.log.Warn("refused a ZeroMQ connection of another Unix user", "host_uid_gid_pid", request[address])
		return "", false
	}
	if request[domain] == hostDomain {
		return "", true
	}
	pool := m.pool.Load()
	if pool == nil || request[mechanism] != "CURVE" || len(request) <= credential {
		return "", false
	}
	key := zmq4.Z85encode(request[credential])
	member := pool.find(func(w *members.Worker) bool { return w.Curve == key })
	if member == nil {
		return "", false
	}
	return member.Name, true
}

// isOwnUser reads the address that ZeroMQ gives the other end of a Unix socket: HOST:UID:GID:PID, from SO_PEERCRED.
func isOwnUser(address string) bool {
	parts := strings.Split(address, ":")
	return len(parts) >= 4 && parts[len(parts)-3] == strconv.Itoa(os.Geteuid())
}
