package e2e

import (
	"crypto/ed25519"
	"crypto/tls"
	bin "encoding/binary"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/pebbe/zmq4"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func altered(t *testing.T, token string, change func(*state.Token)) string {
	parsed, err := state.ParseToken(token)
	require.NoError(t, err)
	change(parsed)
	return parsed.Encode()
}

// secure connects with a key, whoever answers.
func secure(t *testing.T, key ed25519.PrivateKey, address, protocol string) *tls.Conn {
	identity, err := trust.NewIdentity(key)
	require.NoError(t, err)
	conn, err := trust.Dial(soon(t), address, identity.Config(func([]byte) bool { return true }, protocol))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(waitLimit)))
	return conn
}

// answerTo sends a line, and returns all that comes back before the connection ends.
func answerTo(t *testing.T, conn *tls.Conn, value any) string {
	_ = json.NewEncoder(conn).Encode(value) // it may have been refused already
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

func TestOnlyAGoodTokenAdmits(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	impostor := newPool(p.another(), anyPort, "")
	good, used, revoked := p.token(""), p.token(""), p.token("")
	p.another().member("first", used).status()
	p.run("token revoke --state state " + revoked)
	for cause, token := range map[string]string{
		"has no token":              "",
		"damaged or cut short":      good[:len(good)-2],
		"not one of this pool's":    altered(t, good, func(t *state.Token) { t.Secret[0]++ }),
		"expired":                   p.token("--ttl 1ms"),
		"has been used":             used,
		"has been revoked":          revoked,
		"its key is not the pool's": altered(t, good, func(t *state.Token) { t.Coordinators = []string{impostor.address} }),
	} {
		p.another().member("a", token).exits(1).complains(cause)
	}
	require.NotContains(t, impostor.coordinator.stderr.String(), "worker", "the false coordinator has received no greeting")
	p.awaitWorkers("first=available")

	hello := state.Hello{Version: wire.Version, Name: "first", Address: "127.0.0.1:1", Curve: strings.Repeat("a", 40)}
	var notice map[string]any
	require.NoError(t, json.Unmarshal([]byte(answerTo(t, secure(t, trust.NewKey(), p.address, state.Protocol), hello)), &notice))
	require.Len(t, notice, 2, "a version and a refusal, and no state: %v", notice)
	require.Contains(t, notice, "Refusal")
	old := map[string]any{"Version": 0, "Name": "old", "Unknown": true}
	require.Regexp(t, `version 0.* 1`, answerTo(t, secure(t, trust.NewKey(), p.address, state.Protocol), old))
	p.another().member("a", good, "--advertise", "localhost:99999").exits(1).complains("not an address")
	p.another().member("a", good).status() // none of that has used it up
}

type credential struct {
	Key         ed25519.PrivateKey
	CurvePublic string `json:"curve_public"`
	CurveSecret string `json:"curve_secret"`
}

func (w *worker) credential() (c credential) {
	require.NoError(w.t, json.Unmarshal(w.host.read("state-"+w.name+"/credential.json"), &c))
	return c
}

// handshake connects a ZeroMQ socket to a worker, and reports whether its key was accepted.
func (w *worker) handshake(public, secret string) bool {
	t := w.t
	context, err := zmq4.NewContext()
	require.NoError(t, err)
	defer func() { _ = context.Term() }()
	dealer, _ := context.NewSocket(zmq4.DEALER)
	monitor, _ := context.NewSocket(zmq4.PAIR)
	defer func() { _, _ = dealer.Close(), monitor.Close() }()
	require.NoError(t, dealer.Monitor("inproc://events", zmq4.EVENT_HANDSHAKE_SUCCEEDED|zmq4.EVENT_HANDSHAKE_FAILED_AUTH))
	require.NoError(t, monitor.Connect("inproc://events"))
	require.NoError(t, monitor.SetRcvtimeo(waitLimit))
	require.NoError(t, dealer.ClientAuthCurve(w.credential().CurvePublic, public, secret))
	require.NoError(t, dealer.Connect("tcp://"+w.status().Pool.Address))
	event, _, _, err := monitor.RecvEvent(0)
	require.NoError(t, err)
	require.NoError(t, dealer.Monitor("", 0))
	return event == zmq4.EVENT_HANDSHAKE_SUCCEEDED
}

func TestAWorkerServesOnlyMembersAndEachUnderItsOwnName(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, c := p.join("a"), p.join("c")
	a.await("knows c", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	address, member := a.status().Pool.Address, c.credential()
	greeting := func(name string) map[string]any {
		return map[string]any{"Hello": wire.PeerHello{Version: wire.Version, Name: name, Generation: 1, Link: 77}}
	}
	require.Empty(t, answerTo(t, secure(t, trust.NewKey(), address, "tensorferry-link"), greeting("c")))
	require.Empty(t, answerTo(t, secure(t, trust.NewKey(), address, "tensorferry-data"), nil))
	require.Contains(t, answerTo(t, secure(t, member.Key, address, "tensorferry-link"), greeting("b")), "cannot speak as")
	public, secret, err := zmq4.NewCurveKeypair()
	require.NoError(t, err)
	require.False(t, a.handshake(public, secret))
	require.True(t, a.handshake(member.CurvePublic, member.CurveSecret))

	// The test plays c, so it knows the link's id, and leaves a pass waiting to be pulled.
	other := p.join("d")
	a.await("knows d", func(s *client.Status) bool { return len(s.Pool.Members) == 3 })
	require.NoError(t, json.NewEncoder(secure(t, member.Key, address, "tensorferry-link")).Encode(greeting("c")))
	a.await("has the link", func(s *client.Status) bool { return len(s.Peers) == 1 })
	a.dial("producer").Start(soon(t), message("c/inbox", 1, mib))
	a.awaitHeld("worker c", mib)
	pull := func(key ed25519.PrivateKey) (got []byte) {
		for shipment := range uint64(8) {
			conn := secure(t, key, address, "tensorferry-data")
			require.NoError(t, bin.Write(conn, bin.LittleEndian, []uint64{77, shipment, 0, 64}))
			answer := make([]byte, 2+64)
			n, _ := io.ReadFull(conn, answer)
			got = append(got, answer[2:n]...)
		}
		return got
	}
	require.Empty(t, pull(other.credential().Key))
	require.Equal(t, pattern(1, "t0", 64), pull(member.Key))
}

func TestRevokingATokenClosesItsWorkersLinks(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	token := p.token("")
	a, b, c := p.another().member("a", token), p.join("b", "--peer-timeout", "1h"), p.join("c", "--peer-timeout", "1h")
	send(t, a.dial("producer"), message("b/inbox c/inbox", 1, mib))
	a.pause() // so its peers must do it, and not by its silence
	p.run("token revoke --state state " + token)
	revoked := time.Now()
	for _, w := range []*worker{b, c} {
		w.await("has no link", func(s *client.Status) bool { return len(s.Peers) == 0 })
	}
	t.Log("the links were closed after", time.Since(revoked))
	require.ErrorIs(t, b.dial("producer").Send(soon(t), message("a/inbox", 2, 8)), client.ErrUnreachable)
	require.False(t, b.handshake(a.credential().CurvePublic, a.credential().CurveSecret))
	a.resume()
	a.exits(1).complains("expelled")
	a.host.member("a", "").exits(1).complains("revoked")
	require.Contains(t, p.run("token list --state state"), "revoked")
}
