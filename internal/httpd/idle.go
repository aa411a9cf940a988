package httpd

import (
	"net"
	"net/http"
	"sync"

	"github.com/tensorferry/tensorferry/internal/transport/lobby"
)

const maxIdle = 256

// boundIdle returns a ConnState hook that keeps the connections without a request in a lobby.
func boundIdle() func(net.Conn, http.ConnState) {
	idle := lobby.Lobby{Limit: maxIdle}
	var leaves sync.Map
	return func(conn net.Conn, state http.ConnState) {
		if leave, ok := leaves.LoadAndDelete(conn); ok {
			leave.(func() bool)()
		}
		if state == http.StateNew || state == http.StateIdle {
			leaves.Store(conn, idle.Enter(func(error) { _ = conn.Close() }))
		}
	}
}
