package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// findings is what is not yet as it should be.
type findings struct {
	problems []string
	leaked   int64
}

func (f *findings) addf(format string, args ...any) {
	f.problems = append(f.problems, fmt.Sprintf(format, args...))
}

// await repeats the checks until they find nothing, or the timeout has passed. What is found then is a broken promise.
func (s *soak) await(ctx context.Context, checks ...func(context.Context, *findings)) {
	deadline, logged := time.Now().Add(timeout), time.Now()
	for {
		var f findings
		for _, check := range checks {
			check(ctx, &f)
		}
		if len(f.problems) > 0 && time.Since(logged) > time.Second {
			s.logf("waiting: %s", strings.Join(f.problems, "; "))
			logged = time.Now()
		}
		if len(f.problems) == 0 || !wait.Sleep(ctx, 50*time.Millisecond) {
			return
		} else if time.Now().After(deadline) {
			s.eachStatus(ctx, new(findings), func(w *wire.Status) {
				text, _ := json.Marshal(w)
				s.logf("status: %s", text)
			})
			s.locked(func() {
				s.report.LeakedBytes += f.leaked
				for _, problem := range f.problems {
					s.report.breakf("%s", problem)
				}
			})
			return
		}
	}
}

// rest lets all work end, with every process alive, and then settles the round.
func (s *soak) rest(ctx context.Context) error {
	s.logf("rest")
	s.order(restOrder)
	for _, m := range s.workers {
		if err := m.renewSupervised(ctx); err != nil {
			return err
		}
	}
	s.await(ctx, s.findBusyClients, s.findMissing, s.findOverfullCaches, s.findBusyJobs, s.findPoolBehind)
	s.await(ctx, s.dropWeights, s.clearCaches, s.findLeftovers, s.findStrayMappings, s.findUnloggedLinks)
	if err := s.catchUp(ctx); err != nil {
		return err
	}
	if len(s.figures().Broken) == 0 { // or else jobs may be under way
		s.eachStatus(ctx, new(findings), func(w *wire.Status) {
			s.locked(func() { s.ledger.compareEnded(w.Name, w.Jobs) })
		})
		if err := s.compareTasks(ctx); err != nil {
			return err
		}
	}
	s.locked(s.ledger.settle)
	return nil
}

func (s *soak) sampleWorkers() error {
	for i, m := range s.workers {
		sample, err := sample(m.PID())
		if err != nil {
			return err
		}
		sample.Seconds = time.Since(s.began).Seconds()
		s.locked(func() {
			w := s.report.Workers[i]
			sample.Jobs = s.ledger.jobs[w.Name].accepted
			w.Lives = m.lives
			w.Samples = append(w.Samples, sample)
		})
	}
	return nil
}

// finish kills the clients and then the workers, and looks for what either leave.
func (s *soak) finish(ctx context.Context) error {
	for _, m := range s.clients {
		m.kill()
	}
	for _, m := range s.workers {
		if err := m.dismissSupervised(); err != nil {
			return err
		}
	}
	s.await(ctx, s.findLeftovers, s.findLeases)
	for _, m := range s.workers {
		m.kill()
	}
	files, err := os.ReadDir(s.folder.spill())
	s.locked(func() {
		for _, file := range files {
			if info, err := file.Info(); err == nil {
				s.report.LeakedBytes += info.Size()
			}
			s.report.breakf("leaked: the spill file %s outlives its worker", file.Name())
		}
		s.report.checkGrowth()
	})
	return cmp.Or(err, ctx.Err())
}

func (s *soak) status(ctx context.Context, worker string) (*wire.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return admin.Status(ctx, s.dirOf(worker), worker)
}

func (s *soak) eachStatus(ctx context.Context, f *findings, check func(*wire.Status)) {
	for _, site := range sites {
		if status, err := s.status(ctx, site.name); err != nil {
			f.addf("worker %s does not answer: %v", site.name, err)
		} else {
			check(status)
		}
	}
}

func (s *soak) findBusyClients(_ context.Context, f *findings) {
	s.locked(func() {
		for _, m := range s.clients {
			if !s.ledger.rested[m.id] {
				f.addf("%s still waits for an answer", m.id)
			}
		}
	})
}

func (s *soak) findMissing(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if want := len(s.layout.clients()); w.Clients != want {
			f.addf("worker %s is %s with %d clients, not %d; its runners are %+v",
				w.Name, w.State, w.Clients, want, w.Runners)
		} else if len(w.Graphs) == 0 {
			f.addf("worker %s does not get the graph", w.Name)
		} else if missing := w.Graphs[0].Missing; len(missing) > 0 {
			f.addf("the graph does not recover at worker %s: %s", w.Name, strings.Join(missing, "; "))
		}
	})
}

func (s *soak) findBusyJobs(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if j := w.Jobs; j.Active+j.Pending+j.Placed+j.Unrecorded > 0 {
			f.addf("worker %s has jobs that do not end, or that the pool does not record: %+v", w.Name, j)
		}
	})
}

// findUnloggedLinks finds lost links of which the ledger has yet to learn.
func (s *soak) findUnloggedLinks(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		m := s.workers[slices.IndexFunc(s.workers, func(m *member) bool { return m.site.name == w.Name })]
		s.locked(func() {
			if logged := s.ledger.unlinked[m.id]; logged < w.LinksLost {
				f.addf("worker %s has lost %d links, and logged %d", w.Name, w.LinksLost, logged)
			}
		})
	})
}

func (s *soak) findLeftovers(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if used := w.Arena.UsedBytes + w.Arena.SpilledBytes; used > 0 || w.Tensors > 0 {
			f.leaked += used
			f.addf("leaked: worker %s keeps %s and %d tensors; its holders are %+v",
				w.Name, units.Size(used), w.Tensors, w.Holders)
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
	type file struct{ device, inode uint64 }
	pids := map[processID]int{}
	for _, m := range slices.Concat(s.workers, s.clients) {
		pids[m.id] = m.PID()
		if p := s.supervisedOf(m.site.name); p != nil {
			pids[p.id] = p.Pid
		}
	}
	known, all := map[file]bool{}, map[processID][]*procfs.ProcMap{}
	for who, pid := range pids {
		mappings, err := sharedMappings(pid)
		if err != nil {
			f.addf("%s: %v", who, err)
		}
		all[who] = mappings
		for _, mapped := range mappings {
			if who.Role == workerRole && mapped.Perms.Write {
				known[file{mapped.Dev, mapped.Inode}] = true
			}
		}
	}
	for who, mappings := range all {
		for _, mapped := range mappings {
			if segment := (file{mapped.Dev, mapped.Inode}); !known[segment] {
				size := int64(mapped.EndAddr - mapped.StartAddr)
				known[segment] = true
				f.leaked += size
				f.addf("leaked: %s maps a segment of %s that no worker has", who, units.Size(size))
			}
		}
	}
}

// sample measures a worker's process.
func sample(pid int) (Sample, error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return Sample{}, err
	}
	status, errStatus := p.NewStatus()
	files, errFiles := p.FileDescriptors()
	return Sample{MemoryBytes: int64(status.RssAnon), OpenFiles: int64(len(files))}, errors.Join(errStatus, errFiles)
}

// sharedMappings returns the segments and spill files that a process maps.
func sharedMappings(pid int) ([]*procfs.ProcMap, error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	all, err := p.ProcMaps()
	other := func(m *procfs.ProcMap) bool { return !m.Perms.Shared || !strings.HasSuffix(m.Pathname, "(deleted)") }
	return slices.DeleteFunc(all, other), err
}
