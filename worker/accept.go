package worker

import (
	"errors"
	"net"
	"os"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxClients also bounds the connections that have yet to greet. A client that is
// dropped and does not read blocks two threads, and Go allows 10,000.
const maxClients = 4096

// accept keeps a descriptor in reserve, so that it can still say why it refuses
// a connection when there is no other.
func (w *Worker) accept(reserve *os.File) {
	ungreeted := lobby.Lobby{Limit: maxClients}
	defer func() { _ = reserve.Close() }()
	for {
		raw, err := w.claim.Listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil && reserve != nil:
			_ = reserve.Close()
			reserve = nil
			continue
		case err != nil:
			w.log.Warn("cannot accept a connection", "cause", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		conn, err := sock.New(raw)
		if err != nil {
			w.log.Warn("refused a connection", "cause", err)
			continue
		}
		conn.Confine()
		leave := ungreeted.Enter(func(why error) { refuse(conn, why) })
		if reserve == nil {
			reserve, _ = os.Open("/")
		}
		var why error
		if reserve == nil { // the connection has taken the last descriptor
			why = sock.CheckSpareFiles()
		}
		if why != nil && leave() {
			w.log.Warn("refused a connection", "cause", why)
			refuseAfterGreeting(raw, conn, why)
		} else {
			w.running.Go(func() { w.serve(conn, leave) })
		}
	}
}

// refuseAfterGreeting waits for the greeting first, or else the caller might fail to send it and never read why.
func refuseAfterGreeting(raw *net.UnixConn, conn *sock.Conn, why error) {
	_ = raw.SetReadDeadline(time.Now().Add(flushTimeout))
	_, files, _ := conn.Read()
	sock.CloseFiles(files)
	refuse(conn, why)
}

func refuse(conn *sock.Conn, why error) {
	conn.Post(&wire.Bye{Error: wire.AsError(why)})
	conn.Close()
}
