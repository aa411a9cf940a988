package arena

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/shm"
)

const (
	// minSpillFile keeps small segments from costing a descriptor for every few
	// spilled requests.
	minSpillFile = 16 << 20
	// initialHoles is how many holes a segment records before it allocates.
	initialHoles = 1024
)

// A job asks the manager for memory segments or for a spill file.
type job struct {
	waiter *waiter // nil when nobody waits for it
	sizes  []int64
	spill  bool
}

// manage is the segment manager: the goroutine that does the slow work on segments, off
// the lock. It retires before it creates, so the capacity holds at all times.
func (a *Arena) manage() {
	for range a.wake {
		a.mu.Lock()
		if a.refill && a.job == nil {
			a.refill = false
			if len(a.memory) == 0 {
				a.job = &job{sizes: []int64{a.limits.first}}
			}
		}
		retired, j, closed := a.retired, a.job, a.closed
		a.retired = nil
		a.mu.Unlock()

		for _, s := range retired {
			// If this fails, the pages still go with their last mapping.
			_ = a.destroy(s, true)
		}
		switch {
		case closed:
			a.shutDown()
			return
		case j == nil:
		case j.spill:
			a.addSpillFile(j.waiter)
		default:
			a.grow(j)
		}
	}
}

// grow attaches its segments together, so that the waiter sees them first.
func (a *Arena) grow(j *job) {
	var made []*Segment
	var err error
	for _, size := range j.sizes {
		if j.waiter != nil && !a.stillWaits(j.waiter) {
			break
		}
		var s *Segment
		s, err = a.create(size, false)
		if err != nil {
			break
		}
		made = append(made, s)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	for _, s := range made {
		a.attach(s)
	}
	if err != nil {
		a.noGrowthUntil = time.Now().Add(a.config.RetireAfter)
	}
	if w := j.waiter; err != nil && w != nil && w.link.Listed() {
		w.growErr = fmt.Errorf("arena: grow from %s for a request of %s: %w",
			units.Size(a.memory.size()), units.Size(w.span), err)
		if a.canSpill(&w.request) {
			a.queue.markOverdue(w)
		} else {
			a.answer(w, w.growErr)
		}
	}
	a.finishJob()
}

// addSpillFile serves w from a new file, with room for others if the disk has it.
func (a *Arena) addSpillFile(w *waiter) {
	size := max(w.span, a.limits.standard, minSpillFile)
	s, err := a.create(size, true)
	if err != nil && size > w.span && outOfSpace(err) {
		s, err = a.create(w.span, true)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case err == nil && w.link.Listed():
		space{a.attach(s)}.place(&w.request)
		a.answer(w, nil)
	case err == nil:
		a.retired = append(a.retired, s)
	case w.link.Listed():
		err = fmt.Errorf("arena: spill a request of %s: %w", units.Size(w.span), err)
		a.answer(w, errors.Join(w.growErr, err))
	}
	a.finishJob()
}

func outOfSpace(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, shm.ErrNoMemory)
}

func (a *Arena) stillWaits(w *waiter) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return w.link.Listed()
}

func (a *Arena) create(size int64, spill bool) (*Segment, error) {
	if a.lastID == math.MaxUint32 {
		return nil, errors.New("every segment id has been used")
	}
	s := &Segment{ID: a.lastID + 1, Spilled: spill}
	var err error
	if spill {
		s.Segment, err = shm.CreateSpill(a.config.SpillDir, size)
	} else {
		node := -1 // any
		if a.config.Node != nil {
			node = *a.config.Node
		}
		s.Segment, err = shm.CreateOn("tensorferry:"+a.config.Name, size, node)
	}
	if err != nil {
		return nil, err
	}
	a.lastID = s.ID
	if a.config.OnAdd != nil {
		if err := a.config.OnAdd(s); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

func (a *Arena) destroy(s *Segment, punch bool) error {
	if a.config.OnRetire != nil {
		a.config.OnRetire(s)
	}
	var err error
	if punch {
		err = s.Punch()
	}
	return errors.Join(err, s.Close())
}

// shutDown needs no lock: once the arena is closed, only the manager uses
// a.segments.
func (a *Arena) shutDown() {
	for _, id := range slices.Sorted(maps.Keys(a.segments)) {
		a.closeErr = errors.Join(a.closeErr, a.destroy(a.segments[id], false))
	}
	close(a.stopped)
}

// The methods below need a.mu.

func (a *Arena) start(j *job) {
	a.job = j
	a.wakeManager()
}

func (a *Arena) finishJob() {
	a.job = nil
	a.pause.stop()
	a.review()
	a.wakeManager()
}

func (a *Arena) wakeManager() { wait.Wake(a.wake) }

// attach opens a new segment to reservations.
func (a *Arena) attach(s *Segment) *region {
	a.segments[s.ID] = s
	r := &region{id: s.ID, size: s.Size(), free: newHoles(s.Size(), initialHoles)}
	switch {
	case a.closed:
	case s.Spilled:
		a.spill = append(a.spill, r)
	default:
		a.memory = append(a.memory, r)
		a.fairness.attached(r)
		a.startIdling(r)
	}
	return r
}

// retire takes an empty segment out of use and leaves it to the manager.
func (a *Arena) retire(id uint32) {
	a.memory.remove(id)
	a.spill.remove(id)
	a.fairness.retired(id)
	a.retired = append(a.retired, a.segments[id])
	delete(a.segments, id)
	a.wakeManager()
}

// kept returns the region that idleness never retires, if there is one.
func (a *Arena) kept() *region {
	for _, r := range a.memory {
		if r.size == a.limits.first {
			return r
		}
	}
	return nil
}

func (a *Arena) startIdling(r *region) {
	if r == a.kept() {
		return
	}
	r.emptySince = time.Now()
	if !a.idle.armed {
		a.idle.set(a.config.RetireAfter)
	}
}

// retireIdle retires what has been empty for long enough, and sets the alarm
// for the next such segment.
func (a *Arena) retireIdle() {
	kept := a.kept()
	next := time.Duration(math.MaxInt64)
	for _, r := range slices.Clone(a.memory) {
		if r == kept || !r.empty() {
			continue
		}
		if left := a.config.RetireAfter - time.Since(r.emptySince); left > 0 {
			next = min(next, left)
		} else if a.isSpare(r) {
			next = min(next, max(a.config.RetireAfter, time.Second))
		} else {
			a.retire(r.id)
			a.refill = len(a.memory) == 0
		}
	}
	if next != math.MaxInt64 {
		a.idle.set(next)
	}
	a.review()
}

// lookAhead asks for another segment once little is free, so that no request
// waits while it is prefaulted and pinned. span is what was just reserved.
func (a *Arena) lookAhead(span int64) {
	if !a.config.GrowAhead || a.job != nil || a.queue.Len() > 0 {
		return
	}
	size := a.memory.size()
	step := a.limits.step(size, span)
	if a.memory.freeBytes() >= max(a.spare(size), min(span, step)) || size+step > a.limits.capacity {
		return
	}
	if time.Now().After(a.noGrowthUntil) {
		a.start(&job{sizes: []int64{step}})
	}
}

// spare returns how much an arena of some size tries to keep free.
func (a *Arena) spare(size int64) int64 {
	if a.config.GrowAhead {
		return a.limits.step(size, 0) / 4
	}
	return 0
}

// isSpare reports whether an empty region is one that lookAhead would bring
// straight back.
func (a *Arena) isSpare(r *region) bool {
	rest := a.memory.size() - r.size
	return r.size == a.limits.step(rest, 0) && a.memory.freeBytes()-r.size < a.spare(rest)
}
