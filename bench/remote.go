package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// The transports between hosts.
const (
	transportTLS = "tls"
	transportUCX = "ucx"
)

// remotePaths is how many paths each transport has: remote and link.
const remotePaths = 2

func checkTransport(name string) error {
	if name != transportTLS && name != transportUCX {
		return wire.Errorf(wire.Invalid, "transport %q is neither tls nor ucx", name)
	}
	return nil
}

// chooseTransports returns each of the named transports once, or the default. It checks that they can be measured.
func chooseTransports(names []string) ([]string, error) {
	if len(names) == 0 {
		return []string{transportTLS}, nil
	}
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	for _, name := range names {
		if err := checkTransport(name); err != nil {
			return nil, err
		}
	}
	if slices.Contains(names, transportUCX) {
		return names, checkUCX()
	}
	return names, nil
}

// measureRemote compares both paths of each transport with its ceiling.
func (b *bench) measureRemote(ctx context.Context, workloads []*workload, ceiling *ceiling) error {
	if len(workloads) == 0 {
		return nil
	}
	for _, transport := range b.options.Transports {
		remote, link, err := newRemotePaths(ctx, b.rig, transport, workloads)
		if err != nil {
			return fmt.Errorf("transport %s: %w", transport, err)
		}
		if transport == transportUCX {
			err = b.measureUCX(ctx, workloads, remote, link)
		} else {
			err = b.measureTLS(ctx, workloads, ceiling, remote, link)
		}
		if err != nil {
			return err
		}
		if _, err := linkOf(ctx, link.far, "near", transport); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) measureTLS(ctx context.Context, workloads []*workload, ceiling *ceiling, paths ...path) error {
	bare, err := newBareTLS(b.rig)
	if err != nil {
		return err
	}
	return b.measureAll(ctx, workloads, func(w *workload) []method { return bare.methods(ceiling, w) }, paths...)
}

func (b *bench) measureUCX(ctx context.Context, workloads []*workload, paths ...path) error {
	b.progress("finding the best settings of " + perftestProgram)
	settings, err := fastestPerftests(ctx, b.options.Quick)
	if err != nil {
		return err
	}
	for _, w := range workloads {
		if err := b.sources.load(w); err != nil {
			return err
		}
		for _, p := range paths {
			if err := b.measureAgainstPerftest(ctx, w, p, settings); err != nil {
				return err
			}
		}
	}
	return nil
}

// linkOf describes a worker's link to a peer, which must use the transport.
func linkOf(ctx context.Context, conn *client.Client, peer, transport string) (wire.LinkStatus, error) {
	status, err := conn.Status(ctx)
	if err != nil {
		return wire.LinkStatus{}, err
	}
	for _, link := range status.Pool.Links {
		if link.Peer == peer && link.Transport == transport {
			return link, nil
		}
	}
	return wire.LinkStatus{}, fmt.Errorf("worker %s has no link to %s by %s", conn.Worker(), peer, transport)
}

// newRemotePaths joins two workers to a pool. Their runtime directories differ, which makes them two hosts.
func newRemotePaths(ctx context.Context, r *rig, transport string, all []*workload) (*channelPath, *linkPath, error) {
	suffix := ""
	if transport != transportTLS {
		suffix = "-" + transport
	}
	token, err := r.startPool(ctx, "coordinator"+suffix)
	if err != nil {
		return nil, nil, err
	}
	tokenFile := filepath.Join(r.dir, "token"+suffix)
	if err := os.WriteFile(tokenFile, []byte(token), 0o600); err != nil {
		return nil, nil, err
	}
	_, arena := needsOf(all)
	flags := []string{"--listen", loopback, "--join-file", tokenFile, "--transport", transport}
	if transport == transportUCX {
		flags = append(flags, "--ucx-devices", loopbackDevice)
	}
	start := func(name string) (*client.Client, error) {
		dir := filepath.Join(r.dir, name+suffix)
		if _, err := r.startWorker(dir, name, arena, flags...); err != nil {
			return nil, err
		}
		return r.dial(ctx, dir, name)
	}
	link := &linkPath{label: "link" + suffix, sources: r.sources}
	link.far, err = start("far")
	if err != nil {
		return nil, nil, err
	}
	link.near, err = start("near")
	if err != nil {
		return nil, nil, err
	}
	remote := &channelPath{rig: r, from: link.near, label: "remote" + suffix, to: []string{"far/remote" + suffix}}
	return remote, link, remote.startConsumer(filepath.Join(r.dir, "far"+suffix), "far")
}

// linkPath is the link alone: a client of one host fetches passes that are already in the arena of the other.
type linkPath struct {
	label     string
	sources   *sources
	near, far *client.Client
	published [][]tensor.Tensor
	addresses []string // of those
	keep      int
	kept      []*client.Pass
	times     []float64
}

func (p *linkPath) name() string { return p.label }

func (p *linkPath) begin(ctx context.Context, w *workload) error {
	p.published = w.rotation(p.sources, false)
	p.addresses = nil
	p.keep = w.kept()
	for i, tensors := range p.published {
		key := strconv.Itoa(i)
		if err := p.near.Send(ctx, client.Message{Key: key, Tensors: tensors}); err != nil {
			return err
		}
		p.addresses = append(p.addresses, "near/"+key)
	}
	return nil
}

// fetch returns a pass that is valid until the next call.
func (p *linkPath) fetch(ctx context.Context, address string) (*client.Pass, error) {
	for ; len(p.kept) > p.keep; p.kept = p.kept[1:] {
		if err := p.kept[0].Close(); err != nil {
			return nil, err
		}
	}
	pass, err := p.far.Fetch(ctx, address)
	if err == nil {
		p.kept = append(p.kept, pass)
	}
	return pass, err
}

func (p *linkPath) rotate(ctx context.Context) (int, error) {
	for _, address := range p.addresses {
		start := time.Now()
		if _, err := p.fetch(ctx, address); err != nil {
			return 0, err
		}
		p.times = append(p.times, microseconds(time.Since(start)))
	}
	return len(p.addresses), nil
}

func (p *linkPath) latencies(context.Context) ([]float64, error) {
	times := p.times
	p.times = nil
	return times, nil
}

func (p *linkPath) end(ctx context.Context) error {
	for i, address := range p.addresses {
		pass, err := p.fetch(ctx, address)
		if err != nil {
			return err
		}
		if checksum(pass.Tensors(), nil) != checksum(p.published[i], nil) {
			err = fmt.Errorf("the bytes fetched from %s are not those published", address)
		}
		if err := errors.Join(err, p.near.Drop(ctx, address)); err != nil {
			return err
		}
	}
	kept := p.kept
	p.kept = nil
	return client.CloseAll(kept)
}
