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
	waker   *waker
	stopped chan struct{}

	mu      sync.Mutex // held while a watch is called
	watches map[int32]*watch
	lastID  int32
}

type watch struct {
	use   func(call func(fd int) error) error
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
	p.waker, err = newWaker(epoll)
	if err != nil {
		_ = unix.Close(epoll)
		return nil, err
	}
	go p.run()
	return p, nil
}

// Close stops the poller, once every Serve has returned.
func (p *Poller) Close() {
	p.waker.close()
	<-p.stopped
	_ = unix.Close(p.epoll)
}

// Serve calls ready, on the poller's goroutine, whenever conn's socket has bytes
// or has ended, until ready reports false or conn is closed. ready must not
// wait, and must leave no whole frame buffered when it reports true. conn must be detached.
func (p *Poller) Serve(conn *Conn, ready func() bool) error {
	raw := conn.reader.raw
	use := func(call func(int) error) error { return control(raw, call) }
	return p.serve(&watch{use: use, ready: ready}, conn.closed.Done())
}

// Watch is Serve for a descriptor, until stop is closed.
func (p *Poller) Watch(fd int, stop <-chan struct{}, ready func()) error {
	w := &watch{use: func(call func(int) error) error { return call(fd) }}
	w.ready = func() bool {
		ready()
		return true
	}
	err := p.serve(w, stop)
	if err == net.ErrClosed {
		return nil
	}
	return err
}

func (p *Poller) serve(w *watch, stop <-chan struct{}) error {
	w.ended = make(chan struct{})
	p.mu.Lock()
	p.lastID++
	for p.watches[p.lastID] != nil {
		p.lastID++
	}
	w.id = p.lastID
	err := p.control(w, unix.EPOLL_CTL_ADD)
	if err == nil {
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

func (p *Poller) control(w *watch, op int) error {
	return w.use(func(fd int) error {
		err := unix.EpollCtl(p.epoll, op, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: w.id})
		return os.NewSyscallError("epoll_ctl", err)
	})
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
		found := late.allowsSpin() && spinner.spin(poll)
		for !found && !poll() {
			p.waker.arm(true)
			if p.waker.wait() != nil {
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
