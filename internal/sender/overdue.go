package sender

import (
	"cmp"
	"log/slog"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// OverdueAfter is how long a send waits before its log says why.
	OverdueAfter = 10 * time.Second

	// Sends that become overdue within one check share a line for each destination, up to maxLines.
	checkEvery = time.Second
	maxLines   = 8
)

// waits lists the sends that are neither accepted nor overdue, oldest first. One timer serves them all.
type waits struct {
	line  fifo.List[*Receipt]
	timer *time.Timer // nil while it is not running
	asked map[uint64]chan<- string
}

// watch adds a send. The caller holds s.mu.
func (s *Sender) watch(r *Receipt) {
	r.since = time.Now()
	s.waits.line.Push(&r.waiting, r)
	if s.waits.timer == nil {
		s.waits.timer = time.AfterFunc(OverdueAfter, s.reportOverdue)
	}
}

func (s *Sender) reportOverdue() {
	var reports sync.WaitGroup
	defer reports.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waits.timer = nil
	named := make(map[string]bool)
	for r := range s.waits.line.All() {
		left := OverdueAfter - time.Since(r.since)
		if left > 0 {
			s.waits.timer = time.AfterFunc(max(left, checkEvery), s.reportOverdue)
			return
		}
		r.waiting.Remove()
		if len(r.routes) == 0 || len(named) == maxLines {
			continue
		}
		to := s.address(r.routes[0])
		if !named[to] {
			named[to] = true
			reports.Go(func() { s.ReportWait(r.id, "a send is still waiting", "to", to) })
		}
	}
}

// ReportWait asks the worker why a send or a reservation waits, and logs that, unless it does not wait.
func (s *Sender) ReportWait(id uint64, message string, attrs ...any) {
	why := s.askExplanation(id)
	if why != "" {
		attrs = append(attrs, "worker", s.worker, "waited", OverdueAfter, "cause", why)
		cmp.Or(s.Log, slog.Default()).Warn(message, attrs...)
	}
}

func (s *Sender) askExplanation(send uint64) string {
	id := s.NextID()
	answer := make(chan string, 1)
	s.mu.Lock()
	ended := s.err.Code != ""
	s.waits.asked[id] = answer
	s.mu.Unlock()
	defer s.takeExplanation(&wire.Reply{ID: id})
	if ended {
		return ""
	}
	s.post(&wire.Explain{ID: id, Send: send})
	select {
	case why := <-answer:
		return why
	case <-time.After(4 * Grace):
		return "the worker does not answer"
	}
}

// takeExplanation hands a reply to the Explain that waits for it, and reports whether one did.
func (s *Sender) takeExplanation(f *wire.Reply) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	answer := s.waits.asked[f.ID]
	if answer != nil {
		delete(s.waits.asked, f.ID)
		answer <- string(f.Body)
	}
	return answer != nil
}

// stop ends all waits, and logs nothing.
func (w *waits) stop() {
	for r := range w.line.All() {
		r.waiting.Remove()
	}
	for _, answer := range w.asked {
		answer <- ""
	}
	clear(w.asked)
	if w.timer != nil {
		w.timer.Stop()
	}
}
