package core

import (
	"errors"
	"math"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// forger makes frames that decode but need not make sense. It learns the ids
// and offsets that the worker mentions, so that its lies come close.
type forger struct {
	dice
	heard []uint64
	lease wire.Lend
}

var (
	clientFrames = []wire.Frame{
		&wire.Send{}, &wire.Send{}, &wire.Send{}, &wire.Reserve{}, &wire.Commit{}, &wire.Commit{}, &wire.Abort{}, &wire.Cancel{}, &wire.Return{},
		&wire.Recv{}, &wire.Recv{}, &wire.Fetch{}, &wire.End{}, &wire.Release{}, &wire.Purge{}, &wire.Drop{},
	}
	peerFrames = []wire.Frame{
		&wire.Segment{}, &wire.Retire{}, &wire.Ship{}, &wire.Ship{}, &wire.Shipped{}, &wire.Revoke{}, &wire.Deliver{},
		&wire.Reply{}, &wire.Release{}, &wire.Cancel{}, &wire.Fetch{}, &wire.Purge{}, &wire.Drop{},
	}
)

// frameKinds is above the kind of every frame.
const frameKinds = 80

func ofKind(kind byte) wire.Frame {
	f, _, _ := new(wire.Codec).Decode([]byte{0x91, kind})
	return f
}

func (g *forger) frame(usual []wire.Frame) wire.Frame {
	if g.oneIn(10) {
		return g.like(ofKind(byte(g.IntN(frameKinds))))
	}
	return g.like(pick(g.dice, usual))
}

// like makes a frame of the same kind as f.
func (g *forger) like(f wire.Frame) wire.Frame {
	for {
		v := reflect.New(reflect.TypeOf(f).Elem())
		g.fill(v.Elem(), "")
		if send, ok := v.Interface().(*wire.Send); ok && !g.oneIn(20) {
			if send.Lease = 0; g.lease.ID != 0 && g.oneIn(3) {
				send.Lease, send.Offset, send.End = g.lease.ID, g.lease.Offset, g.lease.Offset+64*g.Int64N(3)
				g.lease.Offset = send.End
			}
		}
		if f, _, err := new(wire.Codec).Decode(wire.Append(nil, v.Interface().(wire.Frame))); err == nil {
			return f
		}
	}
}

func (g *forger) number() uint64 {
	switch n := g.IntN(20); {
	case n == 0:
		return pick(g.dice, []uint64{64, arenaSize, math.MaxUint32, math.MaxInt64, math.MaxUint64})
	case n < 8:
		return pick(g.dice, g.heard[max(len(g.heard)-6, 0):])
	}
	return g.Uint64N(6)
}

func (g *forger) fill(v reflect.Value, name string) {
	switch p := v.Addr().Interface().(type) {
	case *wire.Table:
		*p = pick(g.dice, []wire.Table{
			{}, table(1), table(1), table(1), table(0), table(3, -3), table(arenaSize / 2), table(arenaSize + 1),
			table(wire.MaxBytes), table(-1), {Names: table(1).Names}, {Specs: table(1).Specs},
		})
	case *wire.Places:
		*p = p.Resize(pick(g.dice, []int{0, 1, 1, 1, 2}))
		for i := range len(*p) / wire.PlaceSize {
			p.Set(i, uint32(pick(g.dice, []uint64{1, 1, g.number()})), int64(g.number()))
		}
	case *wire.Metadata, *wire.Indices:
	case *string:
		if *p = pick(g.dice, channels); name == "To" || name == "Address" {
			*p = pick(g.dice, addresses)
		}
		if g.oneIn(10) {
			*p = pick(g.dice, []string{"", "a", "/", "a/", "c/x", "\n"})
		}
	default:
		switch v.Kind() {
		case reflect.Struct:
			for i := range v.NumField() {
				g.fill(v.Field(i), v.Type().Field(i).Name)
			}
		case reflect.Slice:
			n := pick(g.dice, []int{0, 1, 1, 1, 2})
			v.Set(reflect.MakeSlice(v.Type(), n, n))
			for i := range n {
				g.fill(v.Index(i), name)
			}
		case reflect.Bool:
			v.SetBool(g.oneIn(2))
		case reflect.String:
			v.SetString(pick(g.dice, []string{"", "full"}))
		case reflect.Int, reflect.Int64:
			if name != "TTL" || g.oneIn(4) {
				v.SetInt(int64(g.number()))
			}
		default:
			v.SetUint(g.number())
		}
	}
}

func (g *forger) hear(frames []wire.Frame) {
	for _, f := range frames {
		switch f := f.(type) {
		case *wire.Lend:
			g.lease = *f
		case *wire.Ship:
			g.heard = append(g.heard, f.Pass.ID)
		case *wire.Deliver:
			g.heard = append(g.heard, f.Passes[0].ID)
		case *wire.Fetch:
			g.heard = append(g.heard, f.ID)
		}
	}
}

func TestHostileFramesNeitherPanicNorLeak(t *testing.T) {
	check(t, func(t *rapid.T) {
		n, out, g := newNode(t, "a", 128), new(box), new(forger)
		defer func() { require.NoError(t, n.Close()) }()
		sessions := []*Session{n.Open("one", out, false), n.Open("two", out, false)}
		var peer *Peer
		link := func(id uint64) {
			peer = n.PeerUp(&wire.PeerHello{Name: "b", Generation: 1, Link: id}, out, nil, nil)
			require.NoError(t, n.HandlePeer(peer, []PeerFrame{{Frame: &wire.Segment{ID: 1, Size: arenaSize}}}))
		}
		link(1)
		// Most errors are let pass: a refused frame must have broken nothing.
		for _, step := range rapid.SliceOfN(rapid.Uint64(), 200, 400).Draw(t, "steps") {
			g.dice = newDice(step)
			if i := g.IntN(3); i < len(sessions) {
				if err := n.Handle(sessions[i], g.frame(clientFrames)); err != nil && g.oneIn(4) {
					n.Dismiss(sessions[i], err)
					n.EOF(sessions[i])
					sessions[i] = n.Open("next", out, false)
				}
			} else if err := n.HandlePeer(peer, []PeerFrame{{Frame: g.frame(peerFrames)}}); err != nil && g.oneIn(10) {
				n.PeerDown(peer, err)
				n.PeerReleased(peer)
				link(peer.link + 1)
			}
			n.Status()
			g.hear(out.take())
		}
		for _, s := range sessions {
			n.EOF(s)
		}
		n.PeerDown(peer, errors.New("over"))
		n.PeerReleased(peer)
		n.failDials()
		n.clearOut(t)
		n.requireEmpty(t)
	})
}
