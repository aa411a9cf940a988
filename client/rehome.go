package client

import (
	"context"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// rehomeTimeout bounds the wait for an owner that does not answer.
const rehomeTimeout = 10 * time.Second

// rehome runs when the client's worker has gone. Views of another worker's
// arena were held through it, and are now safe only because this client has
// that owner's pipe open, which also keeps all else that the dead worker held.
// So it asks each owner to hold just these views, and then closes the pipe.
// If that fails, the pipe simply stays open until the last view is released.
func (c *Client) rehome() {
	moving := make(map[*source]bool)
	c.mu.Lock()
	defer c.mu.Unlock()
	for p := range c.passes.All() {
		if s := p.source; s != nil && s.pipe != nil && !moving[s] {
			moving[s] = true
			go s.moveViews(c)
		}
	}
}

func (s *source) moveViews(c *Client) {
	ctx, cancel := context.WithTimeout(context.Background(), rehomeTimeout)
	defer cancel()
	dialer := Dialer{Dir: c.dialer.Dir, Name: c.dialer.Name}
	conn, err := dialer.connect(ctx, s.Name)
	if err != nil {
		return
	}
	if adopted(conn, s.requestAdoption(c, conn)) {
		c.mu.Lock()
		s.closePipe()
		c.mu.Unlock()
	}
}

// requestAdoption moves the passes of a source to conn, which closes with the
// last of them, and returns how many there are.
func (s *source) requestAdoption(c *Client, conn *sock.Conn) (count int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	owner := &link{conn: conn, refs: 1}
	defer owner.unref()
	for p := range c.passes.All() {
		if p.source != s || p.layout.Bytes == 0 {
			continue
		}
		d := &p.delivery
		request := &wire.Adopt{ID: d.ID, Generation: s.Generation, Source: s.ID, Shipment: d.Shipment, Delivery: d.ID}
		for i, released := range p.released {
			if released {
				request.Released = append(request.Released, uint32(i))
			}
		}
		conn.Queue(request, nil)
		p.moved, p.link = p.link, owner
		owner.refs++
		count++
	}
	conn.Flush()
	return count
}

func adopted(conn *sock.Conn, count int) bool {
	for count > 0 {
		frame, files, err := conn.Read()
		sock.CloseFiles(files)
		reply, isReply := frame.(*wire.Reply)
		if err != nil || isReply && reply.Error.Code != "" {
			return false
		} else if isReply {
			count--
		}
	}
	return true
}
