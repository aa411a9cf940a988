package peer

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wait"
)

const locateRetry = 250 * time.Millisecond

// locate finds the IP address at which the peer proves its key, unless the link was dialled to one.
// ZeroMQ must never get a name: it would look it up on the thread that serves every link, and try one address.
func (f *remoteEnd) locate(pool *Pool) error {
	if f.endpoint != "" {
		return nil
	}
	if _, err := netip.ParseAddrPort(f.address); err == nil {
		f.endpoint = f.address
		return nil
	}
	ctx, cancel := context.WithTimeout(f.ctx, pool.Silence)
	defer cancel()
	for {
		// With no protocol, the peer hangs up after the handshake.
		conn, err := trust.Dial(ctx, f.address, pool.Identity.Config(trust.Only(f.member.Key)))
		if err == nil {
			f.endpoint = conn.RemoteAddr().String()
			_ = conn.NetConn().Close()
			return nil
		}
		if !wait.Sleep(ctx, locateRetry) {
			return fmt.Errorf("it cannot be reached at %s: %w", f.address, err)
		}
	}
}
