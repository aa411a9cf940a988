package peer

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"

	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

// fabricFor returns the fabric of a data connection, or nil.
func (p *Pool) fabricFor(protocol string) bulk.Fabric {
	if protocol != ucxProtocol {
		return nil
	}
	return p.Fabric
}

func (f *remoteEnd) dialData(pool *Pool) (net.Conn, error) {
	raw, err := (&net.Dialer{Timeout: trust.HandshakeTimeout}).DialContext(f.ctx, "tcp", f.endpoint)
	if err != nil {
		return nil, err
	}
	under := &bulk.Batched{Conn: raw}
	conn := &dataConn{Conn: tls.Client(under, pool.Identity.Config(trust.Only(f.member.Key), f.protocol)), raw: raw}
	conn.stop = context.AfterFunc(f.ctx, func() { _ = conn.raw.Close() })
	// The first byte says that the other side has accepted this one's key, and has sent all its TLS.
	_ = conn.SetDeadline(time.Now().Add(trust.HandshakeTimeout))
	if _, err := io.ReadFull(conn, make([]byte, 1)); err != nil {
		return nil, errors.Join(err, conn.Close())
	} else if f.protocol == plainProtocol {
		conn.Conn = raw
	} else {
		under.BatchReads()
	}
	return conn, nil
}

// dataConn closes without TLS's goodbye, which could wait.
type dataConn struct {
	net.Conn
	raw  net.Conn
	stop func() bool
}

func (c *dataConn) Close() error {
	c.stop()
	return c.raw.Close()
}

// serveData lets a member pull what was sent to it over its own link, and nothing else.
func (m *Mesh) serveData(pool *Pool, secure *tls.Conn, under *bulk.Batched, member *members.Worker) {
	var conn net.Conn = secure
	protocol := secure.ConnectionState().NegotiatedProtocol
	if _, err := conn.Write([]byte{1}); err != nil {
		return
	} else if protocol == plainProtocol {
		conn = under
	} else {
		under.BatchWrites()
	}
	var bound *link
	unbind := func() bool { return false }
	defer func() { unbind() }() // or the link would keep every connection that it has had
	open := func(id, shipment uint64) ([][]byte, func(), bool) {
		l := m.linkByID(id)
		f, peer := l.remote()
		if f == nil || !bytes.Equal(f.member.Key, member.Key) || bound != nil && bound != l {
			return nil, nil, false
		} else if bound == nil {
			bound = l
			unbind = context.AfterFunc(f.ctx, func() { _ = secure.NetConn().Close() })
		}
		return peer.OpenShipment(shipment)
	}
	if err := bulk.Serve(conn, under.Flush, pool.fabricFor(protocol), pool.Silence, open); err != nil {
		m.log.Warn("a peer cannot pull by UCX", "peer", member.Name, "cause", err)
	}
}
