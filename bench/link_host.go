package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker"
)

const (
	// inviteTimeout is how long the first end waits for the second.
	inviteTimeout = 15 * time.Minute
	// farewellTimeout bounds what an end waits for once its outcome is known.
	farewellTimeout = 3 * time.Second

	// The ends talk on two channels of their TLS workers, in the metadata of passes.
	turnChannel    = "turn"
	failureChannel = "failure"
	noteKey        = "json"
)

// linkSide tells the end that listens from the one that joins.
type linkSide int

const (
	firstSide linkSide = iota
	secondSide
)

func (s linkSide) worker(transport string) string {
	return []string{"first-", "second-"}[s] + transport
}

// linkHost is one end's part of a pool that lasts for one check. It has a worker in this process for each
// transport, and at the first end the coordinator too.
type linkHost struct {
	options    LinkOptions
	own, other linkSide
	transports []string

	address string // of this host, without a port
	dir     string
	token   string
	conns   map[string]*client.Client // by transport
	rdma    bool
	closers []func() error
}

// withLinkHost runs work once both ends have met, and then removes every trace of this one.
func withLinkHost(ctx context.Context, options LinkOptions, work func(context.Context, *linkHost) error) error {
	h := &linkHost{
		options: options, own: firstSide, other: secondSide, conns: make(map[string]*client.Client),
		transports: slices.Compact([]string{transportTLS, options.Transport}),
	}
	if options.Join != "" {
		h.own, h.other = secondSide, firstSide
	}
	err := h.open(ctx)
	if err == nil {
		err = h.meet(ctx, work)
	}
	if err != nil && ctx.Err() != nil {
		h.reportFailure(errors.New("it was interrupted"))
	} else if err != nil {
		h.reportFailure(err)
	}
	for _, closer := range slices.Backward(h.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (h *linkHost) progress(doing string) {
	if h.options.Progress != nil {
		h.options.Progress(doing)
	}
}

func (h *linkHost) open(ctx context.Context) error {
	port, err := h.findAddress()
	if err != nil {
		return err
	}
	h.dir, err = os.MkdirTemp("", "tensorferry-link-")
	if err != nil {
		return err
	}
	h.closers = append(h.closers, func() error { return os.RemoveAll(h.dir) })
	h.token = h.options.Join
	if h.own == firstSide {
		if err := h.startCoordinator(ctx, port); err != nil {
			return err
		}
	}
	for _, transport := range h.transports {
		if err := h.startWorker(ctx, transport); err != nil {
			return err
		}
	}
	return nil
}

// findAddress sets the host's address, and returns the port for a coordinator.
func (h *linkHost) findAddress() (port string, err error) {
	listen := h.options.Listen
	if h.own == secondSide {
		token, err := state.ParseToken(h.options.Join)
		if err != nil {
			return "", wire.Errorf(wire.Invalid, "--join: %v", err)
		}
		if listen == "" && len(token.Coordinators) > 0 {
			listen, err = addressTowards(token.Coordinators[0])
		}
		if err != nil {
			return "", fmt.Errorf("the other host cannot be reached: %w", err)
		}
	}
	h.address, port, err = net.SplitHostPort(listen)
	if err != nil {
		h.address = strings.Trim(listen, "[]")
	}
	if h.address == "" || net.ParseIP(h.address).IsUnspecified() {
		return "", wire.Errorf(wire.Invalid, "--listen needs this host's address on the link, not %q", listen)
	}
	return cmp.Or(port, "0"), nil
}

// addressTowards returns the address from which this host reaches another. It sends nothing.
func addressTowards(other string) (string, error) {
	route, err := net.Dial("udp", other)
	if err != nil {
		return "", err
	}
	return route.LocalAddr().String(), route.Close()
}

func (h *linkHost) startCoordinator(ctx context.Context, port string) error {
	config := coordinator.Config{
		Listen: net.JoinHostPort(h.address, port), State: filepath.Join(h.dir, "coordinator"), Log: quiet,
	}
	c, err := coordinator.Start(ctx, config)
	if err != nil {
		return err
	}
	h.closers = append(h.closers, func() error { c.Close(); return nil })
	// The second end is admitted even with more transports than this one, so that both can say how they differ.
	made, err := api.Local(config.State).CreateToken(ctx, api.TokenOptions{Uses: len(h.transports) + 2})
	h.token = made.Token
	return err
}

func (h *linkHost) startWorker(ctx context.Context, transport string) error {
	// The one segment holds what is offered, the pass that is fetched, and one that is being released.
	segment := (linkKeys+2)*h.options.Size&^(1<<20-1) + 16<<20
	config := worker.Config{
		Name: h.own.worker(transport), Dir: filepath.Join(h.dir, transport), Device: "cpu", Log: quiet,
		Arena: capFor(segment), Segment: segment,
		Listen: net.JoinHostPort(h.address, "0"), Join: h.token, Transport: transport,
	}
	if transport == transportUCX {
		config.UCXDevices = h.options.UCXDevices
	}
	w, err := worker.Start(config)
	if fault, ok := errors.AsType[*worker.Fault](err); ok && transport == transportTLS && h.own == secondSide {
		// A worker's own advice is about flags that this command lacks.
		return fmt.Errorf("cannot join the other host; check that its command still waits, and that this host "+
			"can reach it: %w", fault.Unwrap())
	}
	if err != nil {
		return err
	}
	h.closers = append(h.closers, w.Close)
	if status := w.Status().Pool.UCX; status != nil {
		h.rdma = status.RDMA
	}
	conn, err := client.Dialer{Dir: config.Dir, Name: "link", Wait: startTimeout}.Dial(ctx, config.Name)
	if err != nil {
		return err
	}
	h.closers = append(h.closers, conn.Close)
	h.conns[transport] = conn
	return nil
}

// meet waits for the other end, and runs work with a context that ends when that end fails or goes.
func (h *linkHost) meet(ctx context.Context, work func(context.Context, *linkHost) error) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	conn, peer := h.conns[transportTLS], h.other.worker(transportTLS)
	go func() { // it lasts until the client is closed, since both ends may fail at once
		var cause string
		if pass, err := h.receive(context.Background(), failureChannel, &cause); err == nil {
			abort(otherFailed(cause))
			_ = pass.Close() // only now may the other end go
		}
	}()
	limit := startTimeout
	if h.own == firstSide {
		limit = inviteTimeout
		h.options.Invite(h.token)
	}
	h.progress("waiting for the other host")
	err := awaitMember(ctx, conn, peer, limit)
	if err == nil {
		go func() {
			_, err := conn.Await(ctx, peer+"/never")
			abort(fmt.Errorf("the other host is gone, or cannot be reached: %w", err))
		}()
		err = work(ctx, h)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if h.own == firstSide { // it stays until the second knows that its last note has arrived
		select {
		case <-ctx.Done():
		case <-time.After(farewellTimeout):
		}
	}
	return nil
}

// otherFailed is the cause that the other end gave.
type otherFailed string

func (cause otherFailed) Error() string { return "the other host failed: " + string(cause) }

// reportFailure tells the other end why this one stops, if that end is there and does not know.
func (h *linkHost) reportFailure(cause error) {
	conn := h.conns[transportTLS]
	if _, known := errors.AsType[otherFailed](cause); known || conn == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), farewellTimeout)
	defer cancel()
	if h.own == secondSide {
		_ = awaitMember(ctx, conn, h.other.worker(transportTLS), farewellTimeout)
	}
	_ = h.send(ctx, failureChannel, cause.Error())
}

func awaitMember(ctx context.Context, conn *client.Client, name string, limit time.Duration) error {
	for start := time.Now(); time.Since(start) < limit; time.Sleep(20 * time.Millisecond) {
		status, err := conn.Status(ctx)
		if err != nil || slices.Contains(status.Pool.Members, name) {
			return err
		}
	}
	return fmt.Errorf("the other host has not joined within %v", limit)
}

// send returns once the other end has closed the note.
func (h *linkHost) send(ctx context.Context, channel string, note any) error {
	text, err := json.Marshal(note)
	if err != nil {
		return err
	}
	to := h.other.worker(transportTLS) + "/" + channel
	message := client.Message{To: []string{to}, Metadata: map[string]string{noteKey: string(text)}}
	return h.conns[transportTLS].Start(ctx, message).Done(ctx)
}

// receive reads a note, and returns its pass for the caller to close.
func (h *linkHost) receive(ctx context.Context, channel string, note any) (*client.Pass, error) {
	pass, err := h.conns[transportTLS].Recv(ctx, channel)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal([]byte(pass.Metadata()[noteKey]), note); err != nil {
		return nil, errors.Join(fmt.Errorf("the other host sent a note that cannot be read: %w", err), pass.Close())
	}
	return pass, nil
}

// inTurns runs step at the first end and then at the second, and gives both ends both results.
func inTurns[T any](ctx context.Context, h *linkHost, step func() (T, error)) (results [2]T, _ error) {
	take := func(side linkSide) (err error) {
		if side == h.other {
			h.progress("waiting for the other host")
			pass, err := h.receive(ctx, turnChannel, &results[side])
			if err != nil {
				return err
			}
			return pass.Close()
		}
		results[side], err = step()
		if err != nil {
			return err
		}
		return h.send(ctx, turnChannel, results[side])
	}
	if err := take(firstSide); err != nil {
		return results, err
	}
	err := take(secondSide)
	return results, err
}
