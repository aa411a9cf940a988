package sock

import (
	"cmp"
	"context"
	"net"
	"os"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// handOver is how soon after the last caller the background goroutine reads again.
const handOver = 2 * time.Millisecond

// Pump hands a connection's frames, in order, to one handler. A goroutine that
// waits for an answer reads them itself, for a short while, so that the answer
// crosses no goroutine and wakes no thread. At other times Run reads them.
type Pump struct {
	conn   *Conn
	handle func(wire.Frame, []*os.File) error
	waker  *waker

	reading sync.Mutex // held to read and handle; it guards these two
	spinner spinner
	err     error

	mu       sync.Mutex
	armed    bool
	helping  bool // a caller is reading
	sleepers int  // callers who rely on Run
	timer    *time.Timer
	timing   bool
}

// NewPump takes over the reading of conn, on which nothing may be in progress.
// handle must not wait for anything that a caller of Await may hold.
func NewPump(conn *Conn, handle func(wire.Frame, []*os.File) error) (*Pump, error) {
	fd, err := conn.Detach()
	if err != nil {
		return nil, err
	}
	p := &Pump{conn: conn, handle: handle}
	p.waker, err = newWaker(fd)
	return p, err
}

// Run reads until the connection or the handler fails, and returns why.
func (p *Pump) Run() error {
	defer p.waker.close()
	defer context.AfterFunc(p.conn.closed, p.waker.close)()
	for {
		p.reading.Lock()
		for p.err == nil && p.read() {
		}
		err := p.err
		p.reading.Unlock()
		if err != nil {
			return err
		}
		p.mu.Lock()
		p.armed = false
		p.arm(!p.helping)
		p.mu.Unlock()
		if p.waker.wait() != nil {
			p.reading.Lock()
			defer p.reading.Unlock()
			p.err = cmp.Or(p.err, net.ErrClosed)
			return p.err
		}
	}
}

// read handles what one read of the socket brings, and reports whether that was anything.
func (p *Pump) read() (some bool) {
	for p.err == nil && (!some || p.conn.Buffered()) {
		frame, files, err := p.conn.TryRead()
		if frame == nil && err == nil {
			break
		}
		some = true
		p.err = err
		if err == nil {
			p.err = p.handle(frame, files)
		}
	}
	return some
}

func (p *Pump) arm(on bool) {
	if p.armed != on {
		p.armed = on
		p.waker.arm(on)
	}
}

// Await returns once done reports true, which some frame must bring about, or
// once sleep returns, which it calls if polling does not get that far. With
// no done, it only sleeps.
func (p *Pump) Await(done func() bool, sleep func()) {
	if done != nil && p.help(done) {
		return
	}
	p.mu.Lock()
	p.sleepers++
	p.arm(!p.helping)
	p.mu.Unlock()
	sleep()
	p.mu.Lock()
	p.sleepers--
	p.mu.Unlock()
}

func (p *Pump) help(done func() bool) (finished bool) {
	if spinTime() <= 0 || !p.reading.TryLock() {
		return false
	}
	defer p.reading.Unlock()
	p.mu.Lock()
	p.helping = true
	p.arm(false)
	p.mu.Unlock()

	p.spinner.spin(func() bool {
		p.read()
		finished = done()
		return finished || p.err != nil
	})

	p.mu.Lock()
	defer p.mu.Unlock()
	p.helping = false
	switch {
	case p.err != nil:
		p.waker.close() // so that Run returns it
	case p.sleepers > 0:
		p.arm(true)
	case p.timer == nil:
		p.timing = true
		p.timer = time.AfterFunc(handOver, p.tick)
	case !p.timing:
		p.timing = true
		p.timer.Reset(handOver)
	}
	return finished
}

// tick lets Run read whatever has come that no caller waits for.
func (p *Pump) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timing = false
	p.arm(!p.helping)
}
