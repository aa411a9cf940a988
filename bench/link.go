package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// LinkOptions describes one end of the check of a link between two hosts.
type LinkOptions struct {
	// Listen is this host's address, with or without a port. The end that joins
	// may leave it empty, for the address from which it reaches the other.
	Listen string
	// Join is the token that the first end gave to Invite. It is empty at the first end.
	Join string
	// Transport and UCXDevices are as for a worker. TLS is measured in any case.
	Transport  string
	UCXDevices []string
	// Size is the bytes of a pass.
	Size int64
	// Duration is how long this end fetches by each transport.
	Duration time.Duration
	// Invite is called at the first end, once the other may join.
	Invite func(token string)
	// Progress, if not nil, is told what is being done.
	Progress func(doing string)
}

// LinkReport is what `tensorferry bench link --json` prints, the same at both ends.
type LinkReport struct {
	Results  []LinkResult `json:"results"`
	Warnings []string     `json:"warnings"`
}

// LinkResult is one transport in one direction.
type LinkResult struct {
	Transport     string  `json:"transport"`
	From          LinkEnd `json:"from"`
	To            LinkEnd `json:"to"`
	GBps          float64 `json:"gbps"` // of the median pass
	Spread        float64 `json:"spread"`
	VerifiedBytes int64   `json:"verified_bytes"`
}

// LinkEnd is what a transport uses on one host.
type LinkEnd struct {
	Address string `json:"address"`
	Device  string `json:"device"`
	RDMA    bool   `json:"rdma"`
}

const (
	// linkKeys is how many different passes each end offers. They take turns in
	// the same space, so bytes that a transfer left out are wrong bytes.
	linkKeys                 = 3
	minLinkSize, maxLinkSize = 1 << 20, 1 << 30
	// fetchTimeout bounds a fetch whose bytes do not come although the other end still answers.
	fetchTimeout = 2 * time.Minute
)

func (o LinkOptions) check() error {
	switch {
	case o.Listen == "" && o.Join == "":
		return wire.Errorf(wire.Invalid, "give --listen this host's address, and it prints the other host's command")
	case o.Size < minLinkSize || o.Size > maxLinkSize:
		return wire.Errorf(wire.Invalid, "a pass must have from %s to %s, not %s",
			units.Size(minLinkSize), units.Size(maxLinkSize), units.Size(o.Size))
	case o.Transport != transportUCX && len(o.UCXDevices) > 0:
		return wire.Errorf(wire.Invalid, "UCX's devices are named, but the transport is not ucx")
	}
	return checkTransport(o.Transport)
}

// CheckLink is one end of a check. Each end fetches the other's passes in turn, by each transport, and compares
// every byte. If one end fails, so does the other, with the same cause if it can still be told.
func CheckLink(ctx context.Context, options LinkOptions) (*LinkReport, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	var report *LinkReport
	err := withLinkHost(ctx, options, func(ctx context.Context, h *linkHost) (err error) {
		report, err = h.run(ctx)
		return err
	})
	return report, err
}

// linkPlan is what both ends must agree on.
type linkPlan struct {
	Transport string
	Size      int64
}

// linkFindings is what one end has seen of one transport.
type linkFindings struct {
	End           LinkEnd
	GBps, Spread  float64
	VerifiedBytes int64
}

func (h *linkHost) run(ctx context.Context) (*LinkReport, error) {
	passes := newLinkPasses(int(h.options.Size))
	for _, transport := range h.transports {
		for key := range linkKeys {
			message := client.Message{Key: strconv.Itoa(key), Tensors: passes.of(h.own, key)}
			if err := h.conns[transport].Send(ctx, message); err != nil {
				return nil, err
			}
		}
	}
	own := linkPlan{h.options.Transport, h.options.Size}
	plans, err := inTurns(ctx, h, func() (linkPlan, error) { return own, nil })
	if err != nil {
		return nil, err
	}
	if other := plans[h.other]; other != own {
		return nil, fmt.Errorf("the ends differ: one has --transport %s --size %s, the other --transport %s --size %s",
			own.Transport, units.FlagSize(own.Size), other.Transport, units.FlagSize(other.Size))
	}
	findings, err := inTurns(ctx, h, func() (map[string]linkFindings, error) { return h.measure(ctx, passes) })
	if err != nil {
		return nil, err
	}
	return newLinkReport(h.transports, findings), nil
}

func (h *linkHost) measure(ctx context.Context, passes linkPasses) (map[string]linkFindings, error) {
	all := make(map[string]linkFindings)
	for _, transport := range h.transports {
		h.progress("fetching by " + transport)
		findings, err := h.measureTransport(ctx, transport, passes)
		if err != nil {
			return nil, fmt.Errorf("fetching by %s to %s: %w", transport, h.address, err)
		}
		all[transport] = findings
	}
	return all, nil
}

func (h *linkHost) measureTransport(ctx context.Context, transport string, passes linkPasses) (linkFindings, error) {
	conn, peer := h.conns[transport], h.other.worker(transport)
	if err := awaitMember(ctx, conn, peer, startTimeout); err != nil {
		return linkFindings{}, err
	}
	var rates series
	for start := time.Now(); len(rates) <= linkKeys || time.Since(start) < h.options.Duration; {
		key := len(rates) % linkKeys
		took, err := fetchAndCompare(ctx, conn, fmt.Sprint(peer, "/", key), passes.of(h.other, key))
		if err != nil {
			return linkFindings{}, err
		}
		rates = append(rates, float64(h.options.Size)/1e9/took.Seconds())
	}
	link, err := linkOf(ctx, conn, peer, transport)
	if err != nil {
		return linkFindings{}, err
	}
	end := LinkEnd{Address: h.address, Device: link.Device, RDMA: transport == transportUCX && h.rdma}
	warm := rates[1:] // the first fetch connects
	return linkFindings{end, warm.median(), warm.spread(), int64(len(rates)) * h.options.Size}, nil
}

// fetchAndCompare times the fetch, and not the comparison.
func fetchAndCompare(ctx context.Context, conn *client.Client, address string, want []tensor.Tensor) (
	time.Duration, error,
) {
	ctx, cancel := context.WithTimeoutCause(ctx, fetchTimeout, fmt.Errorf("a pass did not come in %v", fetchTimeout))
	defer cancel()
	start := time.Now()
	pass, err := conn.Fetch(ctx, address)
	if err != nil {
		return 0, cmp.Or(context.Cause(ctx), err)
	}
	took := time.Since(start)
	return took, errors.Join(compareTensors(pass.Tensors(), want), pass.Close())
}

func compareTensors(got, want []tensor.Tensor) error {
	if !slices.EqualFunc(got, want, func(a, b tensor.Tensor) bool { return len(a.Data) == len(b.Data) }) {
		return errors.New("the tensors that arrived do not have the sizes of those that were sent")
	}
	for i, t := range want {
		if bytes.Equal(got[i].Data, t.Data) {
			continue
		}
		at := 0
		for at < len(t.Data)-1 && got[i].Data[at] == t.Data[at] {
			at++
		}
		return fmt.Errorf("wrong bytes arrived, from byte %d of a tensor of %d bytes", at, len(t.Data))
	}
	return nil
}

// linkPasses is random bytes that both ends know. Each pass of each end starts one byte further into them.
type linkPasses []byte

const linkPassCount = 2 * linkKeys

func newLinkPasses(size int) linkPasses {
	random := make([]byte, size+linkPassCount)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	return random
}

// of returns a pass. Its first tensors have odd sizes, on both sides of those at which UCX changes its protocol.
func (p linkPasses) of(end linkSide, key int) (tensors []tensor.Tensor) {
	data := p[int(end)*linkKeys+key:][:len(p)-linkPassCount]
	for i, size := range []int{1, 4<<10 + 1, 100<<10 + 3, len(data)} {
		size = min(size, len(data))
		t := tensor.Tensor{Name: strconv.Itoa(i), DType: tensor.U8, Shape: []int64{int64(size)}, Data: data[:size]}
		tensors = append(tensors, t)
		data = data[size:]
	}
	return tensors
}

func newLinkReport(transports []string, findings [2]map[string]linkFindings) *LinkReport {
	report := &LinkReport{Warnings: []string{}}
	for _, transport := range transports {
		for from := range findings {
			sender, receiver := findings[from][transport], findings[1-from][transport]
			report.Results = append(report.Results, LinkResult{
				Transport: transport, From: sender.End, To: receiver.End,
				GBps: receiver.GBps, Spread: receiver.Spread, VerifiedBytes: receiver.VerifiedBytes,
			})
			if transport == transportUCX && !sender.End.RDMA {
				report.Warnings = append(report.Warnings, fmt.Sprintf(
					"UCX has no RDMA device on %s, so it used TCP on %s; name one there with --ucx-devices",
					sender.End.Address, sender.End.Device))
			}
		}
	}
	if !slices.Contains(transports, transportUCX) {
		report.Warnings = append(report.Warnings, "TLS uses no RDMA; add --transport ucx to check a fabric")
	}
	return report
}
