package bench

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/worker"
)

const loopback = "127.0.0.1:0"

// startPool runs a coordinator in this process, and returns a token for any number of workers.
func (r *rig) startPool(ctx context.Context, name string) (token string, _ error) {
	config := coordinator.Config{Listen: loopback, State: filepath.Join(r.dir, name), Log: quiet}
	c, err := coordinator.Start(ctx, config)
	if err != nil {
		return "", err
	}
	r.onClose(func() error { c.Close(); return nil })
	made, err := api.Local(config.State).CreateToken(ctx, api.TokenOptions{Reusable: true, TTL: new(api.Seconds)})
	return made.Token, err
}

// bareTLS is connections over loopback, both of whose ends are in this process.
type bareTLS [][2]*tls.Conn

func newBareTLS(r *rig) (pairs bareTLS, _ error) {
	key := trust.NewKey()
	identity, err := trust.NewIdentity(key)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", loopback)
	if err != nil {
		return nil, err
	}
	r.onClose(listener.Close)
	config := identity.Config(trust.Only(trust.Public(key)))
	for range bulk.Streams(runtime.GOMAXPROCS(0)) {
		near, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			return nil, err
		}
		r.onClose(near.Close)
		far, err := listener.Accept()
		if err != nil {
			return nil, err
		}
		r.onClose(far.Close)
		pairs = append(pairs, [2]*tls.Conn{tls.Client(near, config), tls.Server(far, config)})
	}
	return pairs, nil
}

// methods copies a rotation over one connection, and over several, with no framing and no answers.
func (pairs bareTLS) methods(c *ceiling, w *workload) (methods []method) {
	for _, streams := range []int{1, len(pairs)} {
		shares := c.split(w, streams)
		run := func(i int) (err error) { // each connection has a writer and a reader
			for _, m := range shares[i/2] {
				if i%2 == 0 {
					_, err = pairs[i/2][0].Write(m.Src)
				} else {
					_, err = io.ReadFull(pairs[i/2][1], m.Dst)
				}
				if err != nil {
					return err
				}
			}
			return nil
		}
		rotate := func(context.Context) (int, error) { return w.passes(), errors.Join(inParallel(2*streams, run)...) }
		methods = append(methods, method{fmt.Sprintf("bare TLS, %d at once", streams), true, false, rotate})
	}
	return methods
}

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
	workers, start := make([]*worker.Worker, count), time.Now()
	err = cmp.Or(inParallel(count, func(i int) (err error) {
		workers[i], err = worker.Start(worker.Config{
			Name: fmt.Sprint("member", i), Dir: r.dir, Device: "cpu", Arena: 1 << 20,
			Listen: loopback, Join: token, Log: quiet,
		})
		return err
	})...)
	workers = slices.DeleteFunc(workers, func(w *worker.Worker) bool { return w == nil })
	for _, w := range workers {
		for err == nil && len(w.Status().Pool.Members) < count {
			time.Sleep(time.Millisecond)
			if time.Since(start) > 4*startTimeout {
				err = fmt.Errorf("worker %s does not learn of all the others", w.Name())
			}
			err = errors.Join(err, ctx.Err())
		}
	}
	result := &Convergence{count, time.Since(start).Seconds()}
	closed := inParallel(len(workers), func(i int) error { return workers[i].Close() })
	return result, errors.Join(append(closed, err)...)
}

// inParallel calls do with each number below n, all at once, and returns the errors.
func inParallel(n int, do func(i int) error) []error {
	errs := make([]error, n)
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { errs[i] = do(i) })
	}
	all.Wait()
	return errs
}
