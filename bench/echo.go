package bench

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"time"

	"github.com/pebbe/zmq4"
)

// pinger times round trips of a small message to another process, back to back.
type pinger struct {
	exchange func() error
	times    []float64 // microseconds
}

func (p *pinger) trial(context.Context) (int, error) {
	const trips = 64
	start := time.Now()
	for range trips {
		if err := p.exchange(); err != nil {
			return 0, err
		}
		end := time.Now()
		p.times = append(p.times, microseconds(end.Sub(start)))
		start = end
	}
	return trips, nil
}

// pingUnix starts a process that answers on a bare Unix socket, through package net.
func (r *rig) pingUnix(name string) (*pinger, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(r.dir, name)})
	if err != nil {
		return nil, err
	}
	r.onClose(listener.Close)
	if _, err := r.start(r.dir, nil, "bench", "role", "echo-unix", listener.Addr().String()); err != nil {
		return nil, err
	}
	_ = listener.SetDeadline(time.Now().Add(startTimeout))
	conn, err := listener.Accept()
	if err != nil {
		return nil, err
	}
	r.onClose(conn.Close)
	message := make([]byte, 8)
	return &pinger{exchange: func() error {
		if _, err := conn.Write(message); err != nil {
			return err
		}
		_, err := io.ReadFull(conn, message)
		return err
	}}, nil
}

func echoUnix(path string) error {
	conn, err := net.Dial("unix", path)
	message := make([]byte, 8)
	for err == nil {
		_, err = io.ReadFull(conn, message)
		if err == nil {
			_, err = conn.Write(message)
		}
	}
	return err
}

// pingZeroMQ starts a process that answers on a bare ZeroMQ socket, over ipc.
func (r *rig) pingZeroMQ() (*pinger, error) {
	endpoint := "ipc://" + filepath.Join(r.dir, "echo-zmq")
	zmq, err := zmq4.NewContext()
	if err != nil {
		return nil, err
	}
	r.onClose(zmq.Term)
	socket, err := zmq.NewSocket(zmq4.DEALER)
	if err != nil {
		return nil, err
	}
	r.onClose(socket.Close)
	err = errors.Join(socket.SetLinger(0), socket.SetSndtimeo(startTimeout), socket.SetRcvtimeo(startTimeout))
	if err := errors.Join(err, socket.Bind(endpoint)); err != nil {
		return nil, err
	}
	_, err = r.start(r.dir, nil, "bench", "role", "echo-zmq", endpoint)
	message := make([]byte, 8)
	return &pinger{exchange: func() error {
		if _, err := socket.SendBytes(message, 0); err != nil {
			return err
		}
		_, err := socket.RecvBytes(0)
		return err
	}}, err
}

func echoZeroMQ(endpoint string) error {
	socket, err := zmq4.NewSocket(zmq4.DEALER)
	if err == nil {
		err = socket.Connect(endpoint)
	}
	for err == nil {
		var message []byte
		message, err = socket.RecvBytes(0)
		if err == nil {
			_, err = socket.SendBytes(message, 0)
		}
	}
	return err
}
