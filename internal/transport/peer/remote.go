package peer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// What a TLS connection between workers is for.
const (
	linkProtocol  = "tensorferry-link"
	dataProtocol  = "tensorferry-data"
	plainProtocol = "tensorferry-plain-data" // it drops TLS after the handshake
	ucxProtocol   = "tensorferry-ucx-data"   // the bytes themselves travel by UCX
)

// maxMessage has room for a heartbeat with the most labels, each of whose bytes JSON may spell with six.
const maxMessage = 8 * wire.MaxLabels * wire.MaxName

// linkMessage is a line on a link's own connection.
type linkMessage struct {
	Hello   *wire.PeerHello `json:",omitempty"`
	Refusal *wire.Error     `json:",omitempty"`
	Plain   bool            `json:",omitempty"` // with Hello: the sender allows unencrypted data
	Address string          `json:",omitempty"` // with Hello: the sender's, which may be newer than the pool's news
	UCX     bool            `json:",omitempty"` // with Hello: the sender asks for UCX
	Cores   int             `json:",omitempty"` // with Hello: how many the sender has

	Beat *members.Beat `json:",omitempty"`
	Sent time.Duration `json:",omitempty"` // by the sender's clock
	Echo time.Duration `json:",omitempty"` // a Sent, returned at once
}

// remoteEnd is what a link to another host has in place of a Unix socket and a pipe.
type remoteEnd struct {
	member   *members.Worker
	address  string // as it advertises it
	endpoint string // the IP address and port behind that; set before the link is up
	lines    *trust.Lines
	protocol string // of its data connections
	device   string // that has this end of its own connection
	puller   *bulk.Puller
	ctx      context.Context // ends with the link, and closes its data connections

	mu              sync.Mutex
	latency, jitter float64
}

func (p *Pool) greeting(hello *wire.PeerHello) linkMessage {
	return linkMessage{
		Hello: hello, Plain: p.Plain, Address: p.Address, UCX: p.Fabric != nil, Cores: runtime.GOMAXPROCS(0),
	}
}

// dataProtocolFor chooses how bulk data travels. Only what both ends ask for replaces TLS.
func (p *Pool) dataProtocolFor(hello *linkMessage) string {
	switch {
	case p.Fabric != nil && hello.UCX:
		return ucxProtocol
	case p.Plain && hello.Plain:
		return plainProtocol
	}
	return dataProtocol
}

func (m *Mesh) dialRemote(pool *Pool, member *members.Worker) error {
	l := m.register(member.Name, rand.Uint64()|1, false)
	if l == nil {
		return errBusy
	}
	defer m.unregister(l)
	conn, err := trust.Dial(m.closing, member.Address, pool.Identity.Config(trust.Only(member.Key), linkProtocol))
	if err != nil {
		return fmt.Errorf("worker %q at %s: %w", member.Name, member.Address, err)
	}
	lines := trust.NewLines(conn, maxMessage)
	defer lines.Close()
	defer context.AfterFunc(m.closing, lines.Close)()
	var answer linkMessage
	err = lines.Exchange(pool.greeting(m.hello(l)), pool.Silence, &answer, trust.HandshakeTimeout)
	switch {
	case err != nil: // as when it has yet to learn that this worker has joined
		return wire.Errorf(wire.Unavailable, "worker %q at %s did not accept the link: %v",
			member.Name, member.Address, err)
	case answer.Refusal != nil:
		return fmt.Errorf("worker %q refused the link: %w", member.Name, *answer.Refusal)
	case answer.Hello == nil || answer.Hello.Link != l.id:
		return wire.Errorf(wire.Invalid, "worker %q did not answer the greeting", member.Name)
	}
	if err := m.checkRemote(answer.Hello, member); err != nil {
		return err
	} else if !m.confirm(l) {
		return errBusy
	}
	l.runRemote(pool, lines, &answer, member, conn.RemoteAddr().String())
	return nil
}

func (m *Mesh) checkRemote(hello *wire.PeerHello, member *members.Worker) error {
	if err := m.checkBuild(hello); err != nil {
		return err
	} else if hello.Name != member.Name || hello.Link == 0 {
		return wire.Errorf(wire.Rejected, "the key of worker %q cannot speak as %.64q", member.Name, hello.Name)
	}
	return nil
}

func (m *Mesh) acceptRemote(pool *Pool, conn *tls.Conn, member *members.Worker) {
	lines := trust.NewLines(conn, maxMessage)
	var greeting linkMessage
	if lines.Receive(&greeting, trust.HandshakeTimeout) != nil || greeting.Hello == nil {
		return
	}
	l, err := m.registerRemote(greeting.Hello, member)
	if err != nil {
		_ = lines.Send(linkMessage{Refusal: new(wire.AsError(err))}, time.Second)
		return
	}
	defer m.unregister(l)
	if lines.Send(pool.greeting(m.hello(l)), pool.Silence) == nil {
		l.runRemote(pool, lines, &greeting, member, "")
	}
}

// registerRemote makes the link that another host asks for. It ends a link to an earlier life of that worker.
func (m *Mesh) registerRemote(hello *wire.PeerHello, member *members.Worker) (*link, error) {
	if err := m.checkRemote(hello, member); err != nil {
		return nil, err
	} else if member.Name == m.name {
		return nil, wire.Errorf(wire.Invalid, "a worker has no link to itself")
	}
	if l := m.register(member.Name, hello.Link, true); l != nil {
		return l, nil
	}
	m.dropIf(member.Name, "it has restarted", func(old *link) bool { return old.generation != hello.Generation })
	return nil, errBusy
}

// runRemote serves a link to another host until it ends. reached is the IP address that it dialled, if it did.
func (l *link) runRemote(pool *Pool, lines *trust.Lines, hello *linkMessage, member *members.Worker, reached string) {
	ctx, end := context.WithCancel(context.Background())
	f := &remoteEnd{member: member, address: member.Address, lines: lines, ctx: ctx}
	f.protocol, f.device = pool.dataProtocolFor(hello), trust.InterfaceOf(lines.LocalIP())
	if trust.Dialable(hello.Address) {
		f.address = hello.Address
	}
	if f.address == member.Address {
		f.endpoint = reached
	}
	f.puller = bulk.NewPuller(bulk.Link{
		ID: l.id, Timeout: pool.Silence, Cores: min(runtime.GOMAXPROCS(0), cmp.Or(hello.Cores, math.MaxInt)),
		Dial: func() (net.Conn, error) { return f.dialData(pool) }, Fabric: pool.fabricFor(f.protocol),
	})
	var beating sync.WaitGroup
	beating.Go(func() { f.beat(pool) })
	hangUp := func() {
		end()
		lines.Close()
	}
	peer := l.serve(hello.Hello, nil, f, hangUp, func() error { return l.receiveHeartbeats(f, pool) })
	beating.Wait()
	f.puller.Close()
	peer.Released() // a stream that is still reading has a hold of its own
}

var epoch = time.Now()

func (f *remoteEnd) beat(pool *Pool) {
	for f.lines.Send(linkMessage{Beat: new(pool.Beat()), Sent: time.Since(epoch)}, pool.Silence) == nil {
		if !wait.Sleep(f.ctx, min(members.BeatEvery, pool.Silence/4)) {
			return
		}
	}
}

func (l *link) receiveHeartbeats(f *remoteEnd, pool *Pool) error {
	for {
		if now := pool.Members()[f.member.Name]; now == nil || !bytes.Equal(now.Key, f.member.Key) {
			return errors.New("it is no longer a member of the pool")
		} else if l.unacknowledgedFor() > pool.Silence {
			return fmt.Errorf("its heartbeats come, but frames do not get through; "+
				"check that it can be reached at %s, and this worker at %s", f.address, pool.Address)
		}
		var s linkMessage
		if err := f.lines.Receive(&s, pool.Silence); err == io.EOF {
			return errGone
		} else if err != nil {
			return err
		} else if s.Sent != 0 {
			_ = f.lines.Send(linkMessage{Echo: s.Sent}, pool.Silence)
		} else if s.Echo != 0 {
			took := (time.Since(epoch) - s.Echo).Seconds()
			f.mu.Lock()
			f.latency = 0.875*cmp.Or(f.latency, took) + 0.125*took
			f.jitter = 0.75*f.jitter + 0.25*math.Abs(took-f.latency)
			f.mu.Unlock()
		}
	}
}

// Edges describes the links to other hosts that have been measured.
func (m *Mesh) Edges() (edges []members.Edge) {
	for _, l := range m.links() {
		if f, _ := l.remote(); f != nil {
			edge := members.Edge{From: l.worker, To: m.name, BytesPerSecond: f.puller.Rate()}
			edge.Protocol = transports[f.protocol]
			f.mu.Lock()
			edge.LatencySeconds, edge.JitterSeconds = f.latency, f.jitter
			f.mu.Unlock()
			if edge.LatencySeconds > 0 {
				edges = append(edges, edge)
			}
		}
	}
	slices.SortFunc(edges, func(a, b members.Edge) int { return cmp.Compare(a.From, b.From) })
	return edges
}

// transports has the names by which users know the data protocols.
var transports = map[string]string{dataProtocol: "tls", plainProtocol: "tcp", ucxProtocol: "ucx"}

// Transports says how the bytes of each link to another host travel.
func (m *Mesh) Transports() []wire.LinkStatus {
	links := []wire.LinkStatus{}
	for _, l := range m.links() {
		if f, _ := l.remote(); f != nil {
			link := wire.LinkStatus{Peer: l.worker, Transport: transports[f.protocol], Device: f.device}
			if f.protocol == ucxProtocol {
				link.Device = m.pool.Load().FabricDevices
			}
			links = append(links, link)
		}
	}
	slices.SortFunc(links, func(a, b wire.LinkStatus) int { return cmp.Compare(a.Peer, b.Peer) })
	return links
}
