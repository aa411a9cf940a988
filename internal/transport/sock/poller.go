package sock

import (
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/spin"
)

const (
	// A connection stays among the active ones for this long after its last frame.
	activeFor = 10 * time.Millisecond
	// Descriptors tend to become ready together. For this long after one did, they are polled
	// as often as the rings are. At other times, a busy poller looks at them once in descriptorsEvery.
	descriptorsActiveFor = time.Millisecond
	descriptorsEvery     = 100 * time.Microsecond
)

// Poller serves many connections on one goroutine, which polls briefly after
// each frame before it sleeps. It polls the rings of the active connections,
// which takes no system call. The others wake it through their sockets.
type Poller struct {
	epoll     int
	waker     *waker
	stopped   chan struct{}
	expecting atomic.Bool

	mu      sync.Mutex // held while a watch is called
	watches map[int32]*watch
	lastID  int32

	// Only the poller's goroutine uses the rest.
	active    []*watch
	events    []unix.EpollEvent // of the descriptors that are ready
	lastEvent spin.Moment
	lastEpoll spin.Moment
	lastSweep spin.Moment
}

type watch struct {
	use   func(call func(fd int) error) error
	id    int32
	ready func() bool
	ended chan struct{}

	withRings *Conn // nil for any other descriptor
	forgotten bool
	active    bool
	served    spin.Moment
}

// NewPoller starts a poller.
func NewPoller() (*Poller, error) {
	epoll, err := newEpoll()
	if err != nil {
		return nil, err
	}
	p := &Poller{epoll: epoll, stopped: make(chan struct{}), watches: make(map[int32]*watch)}
	p.events = make([]unix.EpollEvent, 0, 64)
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

// Serve calls ready whenever conn has bytes or has ended, until ready reports false or conn is closed.
// Apart from the first few, those calls are on the poller's goroutine. ready must not
// wait, and must leave no whole frame buffered when it reports true. conn must be detached.
func (p *Poller) Serve(conn *Conn, ready func() bool) error {
	for conn.ended != nil || !conn.mustWake() {
		if !ready() {
			return nil
		}
	}
	raw := conn.reader.raw
	w := &watch{use: func(call func(int) error) error { return control(raw, call) }, ready: ready}
	if conn.reader.rings != nil {
		w.withRings = conn
	}
	return p.serve(w, conn.closed.Done())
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
	if !w.forgotten {
		w.forgotten = true
		delete(p.watches, w.id)
		_ = p.control(w, unix.EPOLL_CTL_DEL) // a closed socket has left the set by itself
		close(w.ended)
	}
}

// Expect has the poller poll for its next frame, however late the recent ones were.
func (p *Poller) Expect() { p.expecting.Store(true) }

func (p *Poller) run() {
	defer close(p.stopped)
	var spinner spin.Spinner
	var late lateness
	for {
		start := spin.Now()
		found := (p.expecting.Swap(false) || late.allowsSpin()) && spinner.Try(p.look)
		if !found && !p.sleep() {
			return
		}
		end := spin.Now()
		late.note(!found && end.Since(start) > spin.Time())
		p.serveAll(end)
	}
}

// lateness says how often recent frames came too late for polling to find them.
// Polling for those only takes the core from the threads that make them, such as
// a sender's copy.
type lateness int

const (
	tooLate  lateness = 4
	mostLate lateness = 8
)

// note counts a late frame twice as much as a prompt one.
func (l *lateness) note(late bool) {
	if late {
		*l = min(*l+2, mostLate)
	} else {
		*l = max(*l-1, 0)
	}
}

func (l *lateness) allowsSpin() bool { return *l < tooLate }

// look reports whether there is anything to serve.
func (p *Poller) look() bool {
	t := spin.Now()
	if t.Since(p.lastEvent) < descriptorsActiveFor || t.Since(p.lastEpoll) > descriptorsEvery {
		p.lookAtDescriptors(0)
		p.lastEpoll = t
	}
	return len(p.events) > 0 || slices.ContainsFunc(p.active, (*watch).hasBytes)
}

func (p *Poller) lookAtDescriptors(timeout time.Duration) {
	all := p.events[:cap(p.events)]
	p.events = all[:ready(p.epoll, all, timeout)]
}

func (w *watch) hasBytes() bool { return w.withRings.reader.rings.Unread() > 0 }

// sleep returns once there is something to serve. It reports false if the poller is closed.
func (p *Poller) sleep() bool {
	empty := true
	for _, w := range p.active {
		empty = w.withRings.mustWake() && empty
	}
	if empty {
		spin.Block(func() { p.lookAtDescriptors(spin.BlockFor) })
	} else {
		p.look() // while polling is off, nothing else would see the descriptors beside a busy ring
	}
	for empty && len(p.events) == 0 {
		p.waker.arm()
		if p.waker.wait() != nil {
			return false
		}
		p.lookAtDescriptors(0)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.active {
		if !w.forgotten {
			w.withRings.needNotWake()
		}
	}
	return true
}

// serveAll calls the watches that are ready.
func (p *Poller) serveAll(t spin.Moment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, event := range p.events {
		p.lastEvent = t
		if w := p.watches[event.Fd]; w != nil {
			p.serveDescriptor(w, t)
		}
	}
	p.events = p.events[:0]
	sweep := t.Since(p.lastSweep) > activeFor
	for _, w := range p.active {
		if !w.forgotten && w.hasBytes() {
			p.call(w, t)
		}
		sweep = sweep || w.forgotten
	}
	if sweep {
		p.lastSweep = t
		p.active = slices.DeleteFunc(p.active, func(w *watch) bool {
			w.active = !w.forgotten && (t.Since(w.served) < activeFor || !w.withRings.mustWake())
			return !w.active
		})
	}
}

func (p *Poller) serveDescriptor(w *watch, t spin.Moment) {
	p.call(w, t)
	conn := w.withRings
	if conn == nil || w.forgotten {
		return
	}
	if !w.active {
		w.active = true
		p.active = append(p.active, w)
	}
	conn.drainSocket()
	if conn.ended != nil {
		p.call(w, t)
	}
}

func (p *Poller) call(w *watch, t spin.Moment) {
	w.served = t
	if !w.ready() {
		p.forget(w)
	}
}
