package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/worker"
)

const (
	standardPool = 200
	maxPool      = 1000
)

// Convergence is how long workers that start at once take until each knows them all.
type Convergence struct {
	Workers int     `json:"workers"`
	Seconds float64 `json:"seconds"`
}

// converge starts workers in this process, all at once, and stops them again.
func (r *rig) converge(ctx context.Context, count int) (*Convergence, error) {
	token, err := r.startPool(ctx, "crowd")
	if err != nil {
		return nil, err
	}
	workers, errs, start := make([]*worker.Worker, count), make(chan error), time.Now()
	for i := range workers {
		go func() {
			var err error
			workers[i], err = worker.Start(worker.Config{
				Name: fmt.Sprint("member", i), Dir: r.dir, Device: "cpu", Arena: 1 << 20, Listen: loopback, Join: token, Log: quiet,
			})
			errs <- err
		}()
	}
	for range workers {
		if failure := <-errs; failure != nil {
			err = failure
		}
	}
	workers = slices.DeleteFunc(workers, func(w *worker.Worker) bool { return w == nil })
	for _, w := range workers {
		for err == nil && len(w.Status().Pool.Members) < count {
			if time.Sleep(time.Millisecond); time.Since(start) > 4*startPatience {
				err = fmt.Errorf("worker %s does not learn of all the others", w.Name())
			}
			err = errors.Join(err, ctx.Err())
		}
	}
	result := &Convergence{count, time.Since(start).Seconds()}
	for _, w := range workers {
		go func() { errs <- w.Close() }()
	}
	for range workers {
		err = errors.Join(err, <-errs)
	}
	return result, err
}
