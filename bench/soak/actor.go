package soak

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/tensor"
)

// The lines that a client reads on its standard input.
const (
	workOrder = "work"
	jobsOrder = "jobs" // a producer sends mostly jobs, as fast as it can
	restOrder = "rest"
)

const (
	idKey       = "id"
	longestHold = 8 * time.Second
	// holdBudget is how many bytes a client keeps for long. All together must leave an arena room to work.
	holdBudget = arenaSize / 16
)

// actor is a client process.
type actor struct {
	processID
	folder     folder
	journal    *os.File
	mostlyJobs atomic.Bool
	serial     atomic.Uint64
	holding    atomic.Int64

	mu          sync.Mutex
	random      *rand.Rand
	working     context.Context // it has ended while the actor rests
	stopWorking context.CancelFunc
	busy        sync.WaitGroup // what a rest waits for
}

// Play is a client process of Run, which gives it args. It serves until ctx
// ends, and dials again whenever it loses its worker.
func Play(ctx context.Context, args []string) error {
	if len(args) == 2 && args[0] == cleanerRole {
		return folder(args[1]).clean()
	} else if len(args) != 5 {
		return fmt.Errorf("%q is not a role, a folder, a worker, a number and a seed", args)
	}
	number, badNumber := strconv.ParseUint(args[3], 10, 64)
	seed, badSeed := strconv.ParseUint(args[4], 10, 64)
	journal, badFolder := os.OpenFile(folder(args[1]).journal(), os.O_WRONLY, 0)
	if err := errors.Join(badNumber, badSeed, badFolder); err != nil {
		return err
	}
	a := &actor{
		processID: processID{role(args[0]), args[2], number}, folder: folder(args[1]), journal: journal,
		random: rand.New(rand.NewPCG(seed, number)),
	}
	serve := map[role]func(context.Context, *client.Client) error{
		producerRole: a.produce, consumerRole: a.consume, graphRole: a.serveGraph,
		jobsRole: a.serveJobs, supervisedRole: a.serveJobs,
	}[a.Role]
	if serve == nil {
		return fmt.Errorf("there is no role %q", a.Role)
	}
	a.working, a.stopWorking = context.WithCancel(ctx)
	a.stopWorking()
	if a.Role == supervisedRole {
		a.Number = uint64(os.Getpid())
	} else {
		go a.readOrders(ctx)
	}
	for ; ctx.Err() == nil; wait.Sleep(ctx, 10*time.Millisecond) {
		c, err := client.Dialer{Name: a.String()}.Dial(ctx, a.Worker)
		if err == nil {
			err = serve(ctx, c)
		}
		if ctx.Err() != nil && c != nil {
			a.rest() // or Close would finish passes unrecorded
			return c.Close()
		} else if ctx.Err() == nil && !workerIsAway(err) {
			return fmt.Errorf("%s cannot go on: %w", a, err)
		}
	}
	return nil
}

func workerIsAway(err error) bool {
	return errors.Is(err, client.ErrLost) || errors.Is(err, client.ErrUnreachable) ||
		errors.Is(err, client.ErrUnavailable)
}

func (a *actor) readOrders(ctx context.Context) {
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		if orders.Text() == restOrder {
			a.rest()
			a.record(entry{Event: rested})
			continue
		}
		a.mostlyJobs.Store(orders.Text() == jobsOrder)
		a.mu.Lock()
		a.working, a.stopWorking = context.WithCancel(ctx)
		a.mu.Unlock()
	}
}

func (a *actor) rest() {
	a.mu.Lock()
	a.stopWorking()
	a.mu.Unlock()
	a.busy.Wait()
}

// spawn starts work, unless the actor rests.
func (a *actor) spawn(work func(working context.Context)) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	working := a.working
	if working.Err() != nil {
		return false
	}
	a.busy.Go(func() { work(working) })
	return true
}

func (a *actor) record(e entry) {
	e.Who = a.processID
	_ = record(a.journal, e) // it fails only once the soak has gone, which ends this process
}

func (a *actor) newID() string { return fmt.Sprintf("%s.%d", a, a.serial.Add(1)) }

func (a *actor) below(n int) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.random.IntN(n)
}

func (a *actor) oneIn(n int) bool { return a.below(n) == 0 }

func (a *actor) upTo(d time.Duration) time.Duration { return time.Duration(a.below(int(d))) }

// size returns one below most, with each power of two about as likely.
func (a *actor) size(most int) int { return max(minTensor, a.below(max(most>>a.below(12), 1))) }

func (a *actor) check(when, id string, tensors []tensor.Tensor, released int) {
	if err := verify(id, tensors, released); err != nil {
		a.record(entry{Event: corrupted, Detail: fmt.Sprintf("%s: %v", when, err)})
	}
}

// view is tensors in an arena that this process holds.
type view struct {
	id       string
	of       string // toCache for an entry
	tensors  []tensor.Tensor
	released int // the first few
	release  func()
}

// verifyView verifies tensors that have just come.
func (a *actor) verifyView(id string, tensors []tensor.Tensor, release func()) *view {
	a.check("on receipt", id, tensors, 0)
	return &view{id: id, tensors: tensors, release: release}
}

func (a *actor) verifyPass(id string, p *client.Pass) *view {
	return a.verifyView(id, p.Tensors(), func() { _ = p.Close() }) // which fails if the worker has gone
}

func (a *actor) releaseView(v *view) {
	a.check("before release", v.id, v.tensors, v.released)
	v.release()
}

// keep releases a view: mostly at once, but sometimes only after as much as longest.
func (a *actor) keep(v *view, longest time.Duration) {
	size := bytesOf(v.tensors[v.released:])
	hold := func(working context.Context) {
		id := a.newID()
		a.record(entry{Event: held, ID: id})
		wait.Sleep(working, a.upTo(longest))
		a.releaseView(v)
		a.holding.Add(-size)
		a.record(entry{Event: rechecked, ID: id, To: v.of})
	}
	if a.holding.Add(size) > holdBudget || !a.oneIn(10) || !a.spawn(hold) {
		a.holding.Add(-size)
		a.releaseView(v)
	}
}
