package sock

import (
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Poller serves many connections on one goroutine, which polls briefly after
// each frame before it sleeps.
type Poller struct {
	epoll   int
	bell    *bell
	stopped chan struct{}

	mu      sync.Mutex // held while a watch is called
	watches map[int32]*watch
	lastID  int32
}

type watch struct {
	use   func(func(fd uintptr)) error
	id    int32
	ready func() bool
	ended chan struct{}
}

// NewPoller starts a poller.
func NewPoller() (*Poller, error) {
	epoll, err := newEpoll()
	if err != nil {
		return nil, err
	}
	p := &Poller{epoll: epoll, stopped: make(chan struct{}), watches: make(map[int32]*watch)}
	if p.bell, err = newBell(epoll); err != nil {
		_ = unix.Close(epoll)
		return nil, err
	}
	go p.run()
	return p, nil
}

// Close stops the poller, once every Serve has returned.
func (p *Poller) Close() {
	p.bell.close()
	<-p.stopped
	_ = unix.Close(p.epoll)
}

// Adopt prepares a connection, on which nothing may be in progress, for Serve.
func (*Poller) Adopt(conn *Conn) error {
	_, err := conn.detach()
	return err
}

// Serve calls ready, on the poller's goroutine, whenever conn's socket has bytes
// or has ended, until ready reports false or conn is closed. ready must not
// wait, and must leave no whole frame buffered when it reports true.
func (p *Poller) Serve(conn *Conn, ready func() bool) error {
	return p.serve(&watch{use: conn.reader.raw.Control, ready: ready}, conn.closed)
}

// Watch is Serve for a descriptor, until stop is closed.
func (p *Poller) Watch(fd int, stop <-chan struct{}, ready func()) error {
	use := func(f func(uintptr)) error { f(uintptr(fd)); return nil }
	err := p.serve(&watch{use: use, ready: func() bool { ready(); return true }}, stop)
	if err == net.ErrClosed {
		return nil
	}
	return err
}

func (p *Poller) serve(w *watch, stop <-chan struct{}) error {
	w.ended = make(chan struct{})
	p.mu.Lock()
	for w.id = p.lastID + 1; p.watches[w.id] != nil; {
		w.id++
	}
	err := p.control(w, unix.EPOLL_CTL_ADD)
	if p.lastID = w.id; err == nil {
		p.watches[w.id] = w
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}
	select {
	case <-w.ended:
		return nil
	case <-stop:
		p.mu.Lock()
		defer p.mu.Unlock()
		p.forget(w)
		return net.ErrClosed
	}
}

func (p *Poller) control(w *watch, op int) (err error) {
	if err := w.use(func(fd uintptr) {
		err = unix.EpollCtl(p.epoll, op, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN, Fd: w.id})
	}); err != nil {
		return err
	}
	return os.NewSyscallError("epoll_ctl", err)
}

func (p *Poller) forget(w *watch) {
	if p.watches[w.id] == w {
		delete(p.watches, w.id)
		_ = p.control(w, unix.EPOLL_CTL_DEL) // a closed socket has left the set by itself
		close(w.ended)
	}
}

func (p *Poller) run() {
	defer close(p.stopped)
	var spinner spinner
	var events [64]unix.EpollEvent
	n := 0
	poll := func() bool {
		n = ready(p.epoll, events[:])
		return n > 0
	}
	var late lateness
	for {
		start := time.Now()
		for found := late.allowsSpin() && spinner.spin(poll); !found && !poll(); {
			p.bell.arm(true)
			if p.bell.wait() != nil {
				return
			}
		}
		late.note(time.Since(start))
		p.mu.Lock()
		for _, event := range events[:n] {
			if w := p.watches[event.Fd]; w != nil && !w.ready() {
				p.forget(w)
			}
		}
		p.mu.Unlock()
	}
}
