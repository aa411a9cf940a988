// Package core is a worker's state machine for passes, channels, keys and holds.
// It takes frames from clients and peers, and queues the frames that answer them.
// It reserves and frees arena space, but reads no socket and calls no device.
// Package worker does those, and adds each [Feature], such as jobs and graphs.
//
// # Words
//
// A send is a client's batch of passes. A route is one pass going to one address,
// and a leg is a send's routes to one address. A lane keeps one client's legs to an
// address in order. A gate limits what all clients have unfinished at an address.
//
// # Invariants
//
// Every reserved byte of the arena has one owner: a lease, a [Space], or a tensor
// in the store. Space that a client may be writing is freed only at that client's
// EOF, or by a frame that says it is done there: Commit, Abort, Return or a leased Send.
// A tensor is freed only when its last hold goes, and a hold goes only when its holder
// says so or is known to be gone. Timers end passes and keys, but never a reader's hold.
//
// # Locking
//
// One mutex guards the core and its features. [Core.Do] takes it, and so do the other
// exported methods of Core. The methods of all other types need it. An exception says
// so in its comment. The mutex comes before the arena's lock, an outbox's and the event hub's.
package core

import (
	"context"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Config configures a Core.
type Config struct {
	Name         string
	Generation   uint64
	Arena        arena.Config // without hooks
	ChannelLimit int64
	Log          *slog.Logger
	Events       *events.Hub
	Tracer       Tracer // nil unless spans are exported

	// Connect asks for a link to a worker. It must not block, and must lead to
	// a call of PeerUp or Unreachable.
	Connect func(worker string)
	// OnThisHost reports whether a worker of that name shares the runtime directory.
	OnThisHost func(worker string) bool
	// Pin is called before a segment is first used, and Unpin after it was last.
	Pin, Unpin func(*arena.Segment)
}

// Core is the state of one worker.
type Core struct {
	Config
	features   []Feature
	background sync.WaitGroup
	closing    context.Context
	close      context.CancelFunc

	mu       sync.Mutex
	Now      time.Time  // when mu was taken
	Refusal  wire.Error // why new passes are refused, once the worker drains
	Memory   Memory
	Holds    Holds
	Channels Channels
	Keys     Keys
	Gates    Gates
	Peers    Peers
	Holders  Holders

	paused      bool
	pausedSends []*send
	sessions    map[*Session]struct{}
	limits      limits
	keptAnswers keptAnswers
	totals      wire.Status // only its counters and latencies
	lastID      uint64

	ready     ready
	unflushed []*Endpoint
	scratch   scratch
}

// ready lists what a change may have unblocked. Handlers add to these lists in place of
// calling each other, so that a long chain of sends unblocks without recursion.
type ready struct {
	legs     Worklist[*leg]     // for leg.ship
	channels Worklist[*Channel] // for Channel.serve
	gates    Worklist[*gate]    // for gate.admit
	sends    Worklist[*send]    // for send.advance
}

// New makes the arena and an empty state.
func New(config Config) (*Core, error) {
	c := &Core{Config: config, sessions: make(map[*Session]struct{})}
	store := bookkeeping.New()
	c.Holds = Holds{c: c, Store: store, Transit: store.NewHolder("passes waiting to be shipped")}
	c.Channels = Channels{c: c, byName: make(map[string]*Channel)}
	c.Keys = Keys{c: c, byName: make(map[string]*key)}
	c.Gates = Gates{c: c, byLane: map[Lane]*gate{}, byShare: map[string]map[*gate]struct{}{}, closed: map[Lane]bool{}}
	c.Peers = Peers{c: c, byName: make(map[string]*Peer), byLink: make(map[uint64]*Peer)}
	c.Holders = Holders{c: c}
	c.limits = limits{c: c}
	c.keptAnswers.c = c
	c.closing, c.close = context.WithCancel(context.Background())
	c.Memory = Memory{c: c, segments: make(map[uint32]*arena.Segment)}
	config.Arena.OnAdd, config.Arena.OnRetire = c.Memory.addSegment, c.Memory.retireSegment
	a, err := arena.New(config.Arena)
	if err != nil {
		return nil, err
	}
	c.Memory.arena, c.Memory.Limit = a, a.Stats().Limit
	return c, nil
}

// Close unmaps the arena, whose bytes stay as they are for those who still read
// them. Call it once, when nothing in this process writes to the arena and no
// other call is running or will follow.
func (c *Core) Close() error {
	c.Do(c.close)
	c.background.Wait()
	return c.Memory.arena.Close()
}

// Do makes a change under the lock, runs the main loop, and sends the frames that result.
func (c *Core) Do(change func()) {
	c.lock()
	defer c.unlock()
	change()
	c.mainLoop()
}

// mainLoop works until nothing more can happen. It has no goroutine of its own: whoever
// makes a change runs it, so a pass that need not wait crosses no goroutine.
func (c *Core) mainLoop() {
	c.MovePasses()
	for busy := true; busy; {
		busy = false
		for _, f := range c.features {
			if f.Step() {
				busy = true
				c.MovePasses()
			}
		}
	}
}

// MovePasses takes every pass as far as it can go. Passes reach consumers before
// their senders are told. It needs the lock.
func (c *Core) MovePasses() {
	for {
		c.scratch.reset()
		switch ready := &c.ready; {
		case ready.legs.Any():
			ready.legs.Pop().ship()
		case ready.channels.Any():
			ready.channels.Pop().serve()
		case ready.gates.Any():
			ready.gates.Pop().admit()
		case ready.sends.Any():
			ready.sends.Pop().advance()
		default:
			return
		}
	}
}

func (c *Core) lock() {
	c.mu.Lock()
	c.Now = time.Now()
}

// unlock flushes the outboxes after it has let go, since that makes system calls.
func (c *Core) unlock() {
	var few [8]wire.Outbox
	outboxes := few[:0]
	for _, e := range c.unflushed {
		outboxes = append(outboxes, e.out)
		e.unflushed = false
	}
	clear(c.unflushed)
	c.unflushed = c.unflushed[:0]
	c.totals.Latencies.Lock.Observe(time.Since(c.Now), 1)
	c.mu.Unlock()
	for _, out := range outboxes {
		out.Flush()
	}
}

// After calls f under the lock once d has passed. Stopping the timer may come too
// late, so f must check that it is still wanted. After itself takes no lock.
func (c *Core) After(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { c.unlessClosed(f) })
}

// Stop stops a timer, which may be nil.
func Stop(timer *time.Timer) {
	if timer != nil {
		timer.Stop()
	}
}

// Go runs slow work on a goroutine, without the lock, and then calls done under the lock.
// The result cancels the work's context, as Close does. Go needs the lock.
func (c *Core) Go(work func(context.Context), done func()) context.CancelFunc {
	ctx, cancel := context.WithCancel(c.closing)
	if c.closing.Err() == nil {
		c.background.Go(func() {
			defer cancel()
			work(ctx)
			c.unlessClosed(done)
		})
	}
	return cancel
}

func (c *Core) unlessClosed(f func()) {
	c.Do(func() {
		if c.closing.Err() == nil {
			f()
		}
	})
}

// NextID returns a number for a delivery, a lease or a request to a peer. It needs the lock.
func (c *Core) NextID() uint64 {
	c.lastID++
	return c.lastID
}

// turnLength is how many items a long walk visits before it lets others have the lock.
const turnLength = 1024

// InTurns returns a function to call after each item of a walk that grows with the state.
// Anything may change during such a call. It needs the lock.
func (c *Core) InTurns() (step func()) {
	items := 0
	return func() {
		items++
		if items%turnLength == 0 {
			c.yield()
		}
	}
}

func (c *Core) yield() { c.withoutLock(runtime.Gosched) }

func (c *Core) withoutLock(f func()) {
	c.mainLoop()
	c.unlock()
	defer c.lock()
	f()
}
