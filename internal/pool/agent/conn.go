package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Conn is a coordinator's connection to a worker, for one request.
type Conn struct {
	Worker *members.Worker
	stream *stream
	// Close ends the request, if it has not ended.
	Close context.CancelFunc
}

// Dial connects with the pool's identity. The connection is closed when ctx ends.
func Dial(ctx context.Context, pool *trust.Identity, worker *members.Worker) (*Conn, error) {
	conn, err := trust.Dial(ctx, worker.Address, pool.Config(trust.Only(worker.Key), members.AgentProtocol))
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "remote error" { // an alert of TLS
		return nil, wire.Errorf(wire.Unreachable, "worker %q at %s has refused the coordinator; "+
			"its version %s may be too old for the API: %v", worker.Name, worker.Address, worker.Software, err)
	} else if err != nil {
		return nil, wire.Errorf(wire.Unreachable, "the coordinator cannot reach worker %q at %s: %v",
			worker.Name, worker.Address, err)
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = conn.NetConn().Close() })
	return &Conn{worker, newStream(conn), cancel}, nil
}

func (c *Conn) lost(err error) error {
	return wire.Errorf(wire.Lost, "the coordinator has lost its connection to worker %q: %v", c.Worker.Name, err)
}

// Send sends the request.
func (c *Conn) Send(request Request) error {
	request.Life = c.Worker.Life
	if err := c.stream.send(request); err != nil {
		return c.lost(err)
	}
	return nil
}

// Receive returns the next reply, which may be a heartbeat, or else the worker's error.
func (c *Conn) Receive() (*Reply, error) {
	reply := new(Reply)
	if err := c.stream.receive(reply); err != nil {
		return nil, c.lost(err)
	} else if reply.Error != nil {
		return nil, *reply.Error
	}
	return reply, nil
}

// Await returns the next reply that is no heartbeat.
func (c *Conn) Await() (*Reply, error) {
	for {
		reply, err := c.Receive()
		if err != nil || reply.Ready || reply.News != nil || reply.Answer != nil || reply.Size > 0 {
			return reply, err
		}
	}
}

// Write sends bytes of a job's input.
func (c *Conn) Write(data []byte) (int, error) {
	n, err := c.stream.Write(data)
	if err != nil {
		return n, c.lost(err)
	}
	return n, nil
}

// EndInput says that the input is whole. Only then does the worker submit the job.
func (c *Conn) EndInput(digest string) error {
	_, err := fmt.Fprintf(c, "%q\n", digest)
	return err
}

// Result reads the bytes that follow a reply.
func (c *Conn) Result(size int64) io.Reader { return io.LimitReader(c.stream, size) }
