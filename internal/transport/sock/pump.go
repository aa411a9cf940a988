package sock

import (
	"cmp"
	"context"
	"os"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/spin"
	"github.com/tensorferry/tensorferry/internal/transport/ring"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// handOver is how long after the last caller the background goroutine reads again, at least.
const handOver = 4 * time.Millisecond

// Pump hands a connection's frames, in order, to one handler. A goroutine that
// waits for an answer reads them itself, for a short while, so that the answer
// crosses no goroutine and wakes no thread. At other times Run reads them.
//
// Run sleeps on the socket. While callers are at work, the ring does not ask to be
// woken, so Run stays asleep and the other end makes no system call.
type Pump struct {
	conn   *Conn
	handle func(wire.Frame, []*os.File) error

	reading   sync.Mutex // held to read and handle; it guards these four
	spinner   spin.Spinner
	err       error
	stopped   bool // Run has seen err
	expecting bool // a frame is about to come

	mu       sync.Mutex // taken after reading
	helping  bool       // a caller is reading
	helped   bool       // one has been, since the timer was set
	sleepers int        // callers who rely on Run
	timer    *time.Timer
	timing   bool
}

// NewPump takes over the reading of conn, on which nothing may be in progress.
// handle must not wait for anything that a caller of Await may hold.
func NewPump(conn *Conn, handle func(wire.Frame, []*os.File) error) *Pump {
	return &Pump{conn: conn, handle: handle}
}

// Run reads until the connection or the handler fails, and returns why.
func (p *Pump) Run() error {
	var slept error
	for {
		p.reading.Lock()
		p.read() // before the socket, which has only what woke this goroutine
		p.conn.drainSocket()
		if p.expecting {
			p.wait(context.Background(), func() bool { return p.read() || p.err != nil })
		}
		p.mu.Lock()
		relied := p.sleepers > 0 || !p.timing
		p.mu.Unlock()
		p.readAll(relied)
		p.err = cmp.Or(p.err, slept)
		err := p.err
		p.stopped = err != nil
		p.reading.Unlock()
		if err != nil {
			_ = p.conn.socket.SetReadDeadline(time.Time{})
			return err
		}
		slept = p.conn.awaitSocket()
	}
}

// read handles what one read brings, and reports whether that was anything.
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

// readAll handles all that has come. With wake, what comes later wakes Run.
func (p *Pump) readAll(wake bool) {
	for p.err == nil && (p.read() || wake && !p.conn.mustWake()) {
	}
}

// leave ends a turn of a goroutine other than Run's, which holds p.reading.
func (p *Pump) leave(wake bool) {
	if wake {
		p.readAll(true)
	}
	if p.err != nil && !p.stopped {
		_ = p.conn.socket.SetReadDeadline(time.Now()) // so that Run wakes, and returns it
	}
	p.reading.Unlock()
}

// Await returns once done reports true, which some frame must bring about, or once sleep returns, which
// it calls if done stays false for some milliseconds or ctx ends. With no done, it only sleeps.
func (p *Pump) Await(ctx context.Context, done func() bool, sleep func()) {
	if done != nil && p.help(ctx, done) {
		return
	}
	p.mu.Lock()
	p.sleepers++
	helping := p.helping // the helper will then see to it
	p.mu.Unlock()
	if !helping && !p.conn.mustWake() {
		go p.relyOnRun()
	}
	sleep()
	p.mu.Lock()
	p.sleepers--
	p.mu.Unlock()
}

func (p *Pump) relyOnRun() {
	p.reading.Lock()
	p.leave(true)
}

func (p *Pump) help(ctx context.Context, done func() bool) (finished bool) {
	if !p.reading.TryLock() {
		return false
	}
	p.mu.Lock()
	p.helping = true
	p.mu.Unlock()
	p.wait(ctx, func() bool {
		p.read()
		finished = done()
		return finished || p.err != nil
	})
	p.mu.Lock()
	p.helping = false
	p.helped = true
	if !p.timing {
		p.setTimer()
	}
	relied := p.sleepers > 0
	p.mu.Unlock()
	p.leave(relied)
	return finished
}

// wait polls and then blocks, until over reports true or it is time to leave the wait to Run.
func (p *Pump) wait(ctx context.Context, over func() bool) {
	p.conn.needNotWake()
	ended := false
	for again := true; again; again = p.expecting && !ended {
		ended = p.spinner.Try(over)
		p.expecting = false
		if !ended {
			spin.Block(func() {
				p.block(ctx, func() bool {
					ended = over()
					return ended || p.expecting
				})
			})
		}
	}
	p.expecting = false
}

// Expect has whoever reads poll for the next frame. Only the handler may call it.
func (p *Pump) Expect() { p.expecting = true }

// block sleeps on the ring's futex until over reports true, for a short while at most.
func (p *Pump) block(ctx context.Context, over func() bool) {
	rings := p.conn.reader.rings
	if rings == nil {
		return
	}
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, p.Interrupt)()
	}
	defer rings.SetSleep(ring.Awake)
	for start := spin.Now(); !over(); {
		rings.SetSleep(ring.OnFutex)
		left := spin.BlockFor - spin.Now().Since(start)
		if over() || left <= 0 || ctx.Err() != nil { // Interrupt may have come just before
			return
		}
		if rings.Unread() == 0 {
			rings.AwaitBytes(left)
		}
	}
}

// Interrupt has a caller of Await look at once whether it is done, when something other than a frame has made it so.
func (p *Pump) Interrupt() { p.conn.reader.rings.Wake() }

func (p *Pump) setTimer() {
	p.timing = true
	if p.timer == nil {
		p.timer = time.AfterFunc(handOver, p.tick)
	} else {
		p.timer.Reset(handOver)
	}
}

// tick gives the connection back to Run, once callers have stopped reading it.
func (p *Pump) tick() {
	p.mu.Lock()
	busy := p.helped || p.helping
	p.helped = false
	p.timing = false
	if busy {
		p.setTimer()
	}
	p.mu.Unlock()
	if !busy {
		p.relyOnRun()
	}
}
