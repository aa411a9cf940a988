package bench

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

const loopback = "127.0.0.1:0"

// startPool runs a coordinator in this process, and returns a token for any number of workers.
func (r *rig) startPool(ctx context.Context, name string) (token string, _ error) {
	c, err := coordinator.Start(ctx, coordinator.Config{Listen: loopback, State: filepath.Join(r.dir, name), Log: quiet})
	if err != nil {
		return "", err
	}
	r.onClose(func() error { c.Close(); return nil })
	answer := c.Do(ctx, coordinator.Request{Create: &coordinator.TokenOptions{Reusable: true}})
	return answer.Token, answer.Error.Err()
}

// newRemotePath joins two workers to a pool. Their runtime directories differ, which makes them two hosts.
func newRemotePath(ctx context.Context, r *rig, arena int64) (*channelPath, error) {
	token, err := r.startPool(ctx, "coordinator")
	if err != nil {
		return nil, err
	}
	tokenFile := filepath.Join(r.dir, "token")
	if err := os.WriteFile(tokenFile, []byte(token), 0o600); err != nil {
		return nil, err
	}
	p := &channelPath{rig: r, label: "remote", to: []string{"far/remote"}}
	for _, name := range []string{"far", "near"} {
		dir := filepath.Join(r.dir, name)
		if _, err := r.startWorker(dir, name, arena, "--listen", loopback, "--join-file", tokenFile); err != nil {
			return nil, err
		} else if p.from, err = r.dial(ctx, dir, name); err != nil {
			return nil, err
		}
	}
	p.consumer, err = r.startConsumer(filepath.Join(r.dir, "far"), "far", p.label)
	return p, err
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
	for range bulk.Streams {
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
		methods = append(methods, method{name: fmt.Sprintf("bare TLS, %d at once", streams), ceiling: true, rotate: func(context.Context) (int, error) {
			errs := make(chan error)
			for i, share := range shares {
				from, to := pairs[i][0], pairs[i][1]
				go func() { errs <- eachMove(share, func(m cpu.Move) (int, error) { return from.Write(m.Src) }) }()
				go func() { errs <- eachMove(share, func(m cpu.Move) (int, error) { return io.ReadFull(to, m.Dst) }) }()
			}
			var err error
			for range 2 * streams {
				err = errors.Join(err, <-errs)
			}
			return w.passes(), err
		}})
	}
	return methods
}

func eachMove(moves []cpu.Move, do func(cpu.Move) (int, error)) error {
	for _, m := range moves {
		if _, err := do(m); err != nil {
			return err
		}
	}
	return nil
}

// remoteWorkloads returns those to send between hosts.
func (b *bench) remoteWorkloads(all []*workload) []*workload {
	return slices.DeleteFunc(slices.Clone(all), func(w *workload) bool { return !b.options.Remote && (w.name != "large" || b.onGPU()) })
}

func (b *bench) measureRemote(ctx context.Context, workloads []*workload, ceiling *ceiling) error {
	if len(workloads) == 0 {
		return nil
	}
	p, err := newRemotePath(ctx, b.rig, needsOf(workloads).arena)
	if err != nil {
		return fmt.Errorf("path remote: %w", err)
	}
	bare, err := newBareTLS(b.rig)
	for i := 0; err == nil && i < len(workloads); i++ {
		if err = b.sources.load(workloads[i]); err == nil {
			err = b.measure(ctx, workloads[i], p, bare.methods(ceiling, workloads[i]))
		}
	}
	return err
}
