// Package core is a worker's state machine. It takes frames from clients and
// peers, keeps the sends, channels, keys, graphs, jobs and holds, and queues the frames that
// answer. It touches no socket, no device and no tensor's bytes.
//
// # Invariants
//
// Every reserved byte of the arena has one owner: a lease, a send that is not
// yet staged, or a tensor in the store. Space that a client may be writing is
// freed only by that client's Commit, Abort, Return or EOF. A tensor is freed
// only when its last hold goes, and a hold goes only when its holder says so or
// is known to be gone. Timers end passes and keys, but never a reader's hold.
//
// # Locking
//
// One mutex guards everything, and each entry point takes it once however many
// tensors are involved. Handlers change state and note what that may have
// unblocked; unlock then does that work, and flushes the outboxes after it has
// let go. Work that grows with the state takes it in turns.
// Lock order: Core.mu, then the arena's lock, an outbox's or the event hub's.
package core

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Outbox takes frames for a client or a peer. Neither method may block, and
// Queue may not call into the Core.
type Outbox interface {
	// Queue adds a frame, and the file that goes with it if there is one. Only
	// a Progress frame may be kept after it returns.
	Queue(f wire.Frame, file *os.File)
	// Flush sends what was queued.
	Flush()
}

// Config configures a Core.
type Config struct {
	Name         string
	Generation   uint64
	Arena        arena.Config // without hooks
	ChannelLimit int64
	CacheBudget  int64 // bytes of weights that were pulled from peers
	Profile      label.Profile
	MaxJobs      int
	Log          *slog.Logger
	Events       *events.Hub

	// Connect asks for a link to a worker. It must not block, and must lead to
	// a call of PeerUp or Unreachable.
	Connect func(worker string)
	// Wake says that a crew may need another runner. It must not block.
	Wake func()
	// Neighbours lists the other workers that may be running. It does IO, so it is not called under the lock.
	Neighbours func() []string
	// Reload answers a peer that asks this worker to read its configuration again. It blocks.
	Reload func(ctx context.Context, drain bool, timeout time.Duration) wire.ReloadReport
	// Pin is called before a segment is first used, and Unpin after it was last.
	Pin, Unpin func(*arena.Segment)
}

// Core is the state of one worker.
type Core struct {
	config    Config
	arena     *arena.Arena
	reservers sync.WaitGroup // goroutines that wait for the arena
	closing   context.Context
	close     context.CancelFunc

	mu       sync.Mutex
	now      time.Time // when mu was taken
	closed   bool
	store    *bookkeeping.Store
	transit  bookkeeping.Holder // of safety holds, which outlive their senders
	segments map[uint32]*arena.Segment
	sessions map[*Session]struct{}
	peers    map[string]*Peer // linked, or being dialled
	links    map[uint64]*Peer // those for which this worker may hold something
	queues   map[string]*queue
	gates    map[laneKey]*gate
	keys     map[string]*key
	lastID   uint64 // of deliveries, leases and requests to peers

	deployments
	cache    cache
	jobs     jobs
	census   census
	crowding crowding

	arenaLimit   int64
	reserving    int   // sends whose goroutine waits for the arena, or is about to
	pressed      bool  // they wait for an arena that cannot grow
	lendLimit    int64 // to all clients
	leaseLimit   int64 // the largest lease
	lent         int64
	passesStaged uint64
	bytesStaged  uint64
	delivered    struct{ passes, bytes, again uint64 }
	latencies    wire.Latencies
	remote       struct{ bytes, linksLost uint64 }

	refusal    wire.Error // of new passes, once the worker drains
	paused     bool
	held       []*send // that came while it was
	unfinished int     // routes that are neither done nor published
	guests     int     // passes of peers in this worker's channels
	weight     int64   // of sends, and of those passes
	claimed    int64   // by all parties

	agenda  agenda
	dirty   []*party
	scratch scratch
}

// scratch is memory that handlers reuse, so that no tensor costs an allocation.
type scratch struct {
	descriptors []bookkeeping.Descriptor
	layout      *wire.Layout // that descriptors describe,
	generation  uint64       // and their owner's
	described   bookkeeping.Descriptors
	freed       []bookkeeping.Freed
	extents     []arena.Extent
	counts      []int
	specs       []byte
	places      wire.Places
	deliveries  []wire.Delivery
	spaces      []*space
	inlined     int // bytes in the frame being built
	parcels     []wire.Parcel
	borrowed    []bookkeeping.Descriptor
}

// New makes the arena and an empty state.
func New(config Config) (*Core, error) {
	c := &Core{
		config:   config,
		store:    bookkeeping.New(),
		segments: make(map[uint32]*arena.Segment),
		sessions: make(map[*Session]struct{}),
		peers:    make(map[string]*Peer),
		links:    make(map[uint64]*Peer),
		queues:   make(map[string]*queue),
		gates:    make(map[laneKey]*gate),
		keys:     make(map[string]*key),
	}
	c.deployments = newDeployments(c.store)
	c.transit = c.store.NewHolder("passes waiting to be shipped")
	config.Arena.OnAdd, config.Arena.OnRetire = c.addSegment, c.retireSegment
	var err error
	if c.arena, err = arena.New(config.Arena); err != nil {
		return nil, err
	}
	c.arenaLimit = c.arena.Stats().Limit
	c.setLendLimits(c.arenaLimit)
	c.openCache()
	c.openJobs()
	c.closing, c.close = context.WithCancel(context.Background())
	return c, nil
}

// Close unmaps the arena, whose bytes stay as they are for those who still read
// them. Call it once, when nothing in this process writes to the arena and no
// other call is running or will follow.
func (c *Core) Close() error {
	c.lock()
	c.closed = true
	c.mu.Unlock()
	c.close()
	c.reservers.Wait()
	return c.arena.Close()
}

func (c *Core) lock() {
	c.mu.Lock()
	c.now = time.Now()
}

func (c *Core) unlock() {
	c.catchUp()
	c.advanceGraphs()
	c.tendJobs()
	c.tendCache()
	var few [8]Outbox
	outboxes := few[:0]
	for _, p := range c.dirty {
		outboxes, p.dirty = append(outboxes, p.out), false
	}
	clear(c.dirty)
	c.dirty = c.dirty[:0]
	c.latencies.Lock.Observe(time.Since(c.now), 1)
	c.mu.Unlock()
	for _, out := range outboxes {
		out.Flush()
	}
}

// after runs f under the lock once d has passed. Stopping the timer may come
// too late, so f must check that it is still wanted.
func (c *Core) after(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() {
		c.lock()
		defer c.unlock()
		if !c.closed {
			f()
		}
	})
}

func stop(timer *time.Timer) {
	if timer != nil {
		timer.Stop()
	}
}

func (c *Core) nextID() uint64 {
	c.lastID++
	return c.lastID
}
