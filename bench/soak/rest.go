package soak

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// findings is what is not yet as it should be.
type findings struct {
	complaints []string
	leaked     int64
}

func (f *findings) addf(format string, args ...any) {
	f.complaints = append(f.complaints, fmt.Sprintf(format, args...))
}

// await looks until nothing is found, or its patience ends. What is found then is a broken promise.
func (s *soak) await(ctx context.Context, looks ...func(context.Context, *findings)) {
	for deadline := time.Now().Add(patience); ; {
		var f findings
		for _, look := range looks {
			look(ctx, &f)
		}
		if len(f.complaints) == 0 || !sleep(ctx, 25*time.Millisecond) {
			return
		} else if time.Now().After(deadline) {
			s.locked(func() {
				s.report.LeakedBytes += f.leaked
				for _, complaint := range f.complaints {
					s.report.breakf("%s", complaint)
				}
			})
			return
		}
	}
}

// rest lets all work end, with every process alive, and then settles the round.
func (s *soak) rest(ctx context.Context) error {
	s.order(restOrder)
	s.await(ctx, s.findBusyClients, s.findMissing, s.findLeftovers, s.findStrayMappings)
	if err := s.catchUp(ctx); err != nil {
		return err
	}
	s.locked(s.ledger.settle)
	for i, m := range s.workers {
		sample, err := sample(m.PID())
		if err != nil {
			return err
		}
		sample.Seconds = time.Since(s.began).Seconds()
		s.locked(func() {
			w := s.report.Workers[i]
			sample.Jobs = s.ledger.jobs[w.Name]
			w.Lives, w.Samples = m.lives, append(w.Samples, sample)
		})
	}
	return nil
}

// finish kills the clients and then the workers, and looks for what either leave.
func (s *soak) finish(ctx context.Context) error {
	for _, m := range s.members {
		if m.role != workerRole {
			m.kill()
		}
	}
	s.await(ctx, s.findLeftovers, s.findLeases)
	for _, m := range s.workers {
		m.kill()
	}
	files, err := os.ReadDir(s.spill)
	s.locked(func() {
		for _, file := range files {
			if info, err := file.Info(); err == nil {
				s.report.LeakedBytes += info.Size()
			}
			s.report.breakf("leaked: the spill file %s outlives its worker", file.Name())
		}
		s.report.checkGrowth()
	})
	if err != nil {
		return err
	}
	return ctx.Err()
}

func (s *soak) status(ctx context.Context, worker string) (*wire.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return admin.Status(ctx, s.dir, worker)
}

func (s *soak) eachStatus(ctx context.Context, f *findings, look func(*wire.Status)) {
	for _, site := range sites {
		if status, err := s.status(ctx, site.name); err != nil {
			f.addf("worker %s does not answer: %v", site.name, err)
		} else {
			look(status)
		}
	}
}

func (s *soak) findBusyClients(_ context.Context, f *findings) {
	s.locked(func() {
		for _, m := range s.members {
			if m.role != workerRole && !s.ledger.rested[m.life] {
				f.addf("%s still waits for an answer", m.life)
			}
		}
	})
}

func (s *soak) findMissing(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if w.Clients != len(clients) {
			f.addf("worker %s is %s with %d clients, not %d", w.Name, w.State, w.Clients, len(clients))
		} else if len(w.Graphs) == 0 {
			f.addf("worker %s does not get the graph", w.Name)
		} else if missing := w.Graphs[0].Missing; len(missing) > 0 {
			f.addf("the graph does not recover at worker %s: %s", w.Name, strings.Join(missing, "; "))
		}
	})
}

func (s *soak) findLeftovers(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if used := w.Arena.UsedBytes + w.Arena.SpilledBytes; used > 0 || w.Tensors > 0 {
			f.leaked += used
			f.addf("leaked: worker %s keeps %s and %d tensors; its holders are %+v", w.Name, units.Size(used), w.Tensors, w.Holders)
		}
		for _, g := range w.Graphs {
			if g.Active+g.Queued+g.Handles+g.ParkedPlans > 0 {
				f.addf("worker %s keeps the state of requests: %+v", w.Name, g)
			}
		}
	})
}

func (s *soak) findLeases(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if lent := w.Arena.LentBytes; lent > 0 || w.Clients > 0 {
			f.leaked += lent
			f.addf("leaked: worker %s keeps %d dead clients, and %s lent", w.Name, w.Clients, units.Size(lent))
		}
	})
}

// findStrayMappings finds segments that a process keeps alive after their owner has retired them, or has died.
func (s *soak) findStrayMappings(_ context.Context, f *findings) {
	known, all := make(map[segment]bool), make([][]mapping, len(s.members))
	for i, m := range s.members {
		var err error
		if all[i], err = sharedMappings(m.PID()); err != nil {
			f.addf("%s: %v", m.life, err)
		}
		for _, mapped := range all[i] {
			known[mapped.segment] = known[mapped.segment] || m.role == workerRole && mapped.writable
		}
	}
	for i, m := range s.members {
		for _, mapped := range all[i] {
			if !known[mapped.segment] {
				known[mapped.segment] = true
				f.leaked += mapped.size
				f.addf("leaked: %s maps a segment of %s that no worker has", m.life, units.Size(mapped.size))
			}
		}
	}
}
