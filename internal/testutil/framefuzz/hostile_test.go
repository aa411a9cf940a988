package framefuzz

import (
	"errors"
	"math"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// forger makes frames that decode but need not make sense. It learns the ids
// and offsets that the worker mentions, so that its lies come close.
type forger struct {
	coretest.Dice
	seen  []uint64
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

var (
	channels  = []string{"x", "y"}
	addresses = []string{"a/x", "a/y", "b/x", "b/y"}
)

// frameKinds is above the kind of every frame.
const frameKinds = 93

func ofKind(kind byte) wire.Frame {
	f, _, _ := new(wire.Codec).Decode([]byte{0x91, kind})
	return f
}

func (g *forger) frame(usual []wire.Frame) wire.Frame {
	if g.OneIn(10) {
		return g.like(ofKind(byte(g.IntN(frameKinds))))
	}
	return g.like(coretest.Pick(g.Dice, usual))
}

// like makes a frame of the same kind as f.
func (g *forger) like(f wire.Frame) wire.Frame {
	for {
		v := reflect.New(reflect.TypeOf(f).Elem())
		g.fill(v.Elem(), "")
		if send, ok := v.Interface().(*wire.Send); ok && !g.OneIn(20) {
			if send.Lease = 0; g.lease.ID != 0 && g.OneIn(3) {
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
		return coretest.Pick(g.Dice, []uint64{64, coretest.ArenaSize, math.MaxUint32, math.MaxInt64, math.MaxUint64})
	case n < 8:
		return coretest.Pick(g.Dice, g.seen[max(len(g.seen)-6, 0):])
	}
	return g.Uint64N(6)
}

func (g *forger) fill(v reflect.Value, name string) {
	switch p := v.Addr().Interface().(type) {
	case *wire.Table:
		*p = coretest.Pick(g.Dice, []wire.Table{
			{}, coretest.Table(1), coretest.Table(1), coretest.Table(1), coretest.Table(0), coretest.Table(3, -3), coretest.Table(coretest.ArenaSize / 2), coretest.Table(coretest.ArenaSize + 1),
			coretest.Table(wire.MaxBytes), coretest.Table(-1), {Names: coretest.Table(1).Names}, {Specs: coretest.Table(1).Specs},
		})
	case *wire.Places:
		*p = p.Resize(coretest.Pick(g.Dice, []int{0, 1, 1, 1, 2}))
		for i := range len(*p) / wire.PlaceSize {
			p.Set(i, uint32(coretest.Pick(g.Dice, []uint64{1, 1, g.number()})), int64(g.number()))
		}
	case *wire.Metadata, *wire.Indices:
	case *string:
		if *p = coretest.Pick(g.Dice, channels); name == "To" || name == "Address" {
			*p = coretest.Pick(g.Dice, addresses)
		}
		if g.OneIn(10) {
			*p = coretest.Pick(g.Dice, []string{"", "a", "/", "a/", "c/x", "\n"})
		}
	default:
		switch v.Kind() {
		case reflect.Struct:
			for i := range v.NumField() {
				g.fill(v.Field(i), v.Type().Field(i).Name)
			}
		case reflect.Slice:
			n := coretest.Pick(g.Dice, []int{0, 1, 1, 1, 2})
			v.Set(reflect.MakeSlice(v.Type(), n, n))
			for i := range n {
				g.fill(v.Index(i), name)
			}
		case reflect.Bool:
			v.SetBool(g.OneIn(2))
		case reflect.String:
			v.SetString(coretest.Pick(g.Dice, []string{"", "full"}))
		case reflect.Int, reflect.Int64:
			if name != "TTL" || g.OneIn(4) {
				v.SetInt(int64(g.number()))
			}
		default:
			v.SetUint(g.number())
		}
	}
}

func (g *forger) learn(frames []wire.Frame) {
	for _, f := range frames {
		switch f := f.(type) {
		case *wire.Lend:
			g.lease = *f
		case *wire.Ship:
			g.seen = append(g.seen, f.Pass.ID)
		case *wire.Deliver:
			g.seen = append(g.seen, f.Passes[0].ID)
		case *wire.Fetch:
			g.seen = append(g.seen, f.ID)
		}
	}
}

func TestHostileFramesNeitherPanicNorLeak(t *testing.T) {
	coretest.Check(t, func(t *rapid.T) {
		n, out, g := withFeatures(t, "a", 128, func() []string { return nil }), new(coretest.Box), new(forger)
		defer func() { require.NoError(t, n.Close()) }()
		sessions := []*core.Session{n.Open("one", out, false), n.Open("two", out, false)}
		var peer *core.Peer
		var links uint64
		link := func() {
			links++
			peer = n.PeerUp(&wire.PeerHello{Name: "b", Generation: 1, Link: links}, out, nil, nil)
			require.NoError(t, n.FromPeer(peer, &wire.Segment{ID: 1, Size: coretest.ArenaSize}))
		}
		link()
		// Most errors are let pass: a refused frame must have broken nothing.
		for _, step := range rapid.SliceOfN(rapid.Uint64(), 200, 400).Draw(t, "steps") {
			g.Dice = coretest.NewDice(step)
			if i := g.IntN(3); i < len(sessions) {
				if err := n.Handle(sessions[i], g.frame(clientFrames)); err != nil && g.OneIn(4) {
					n.Dismiss(sessions[i], err)
					n.EOF(sessions[i])
					sessions[i] = n.Open("next", out, false)
				}
			} else if err := n.FromPeer(peer, g.frame(peerFrames)); err != nil && g.OneIn(10) {
				n.PeerDown(peer, err)
				n.PeerReleased(peer)
				link()
			}
			n.Status()
			g.learn(out.Take())
		}
		for _, s := range sessions {
			n.EOF(s)
		}
		n.PeerDown(peer, errors.New("over"))
		n.PeerReleased(peer)
		n.FailDials()
		n.ClearOut(t)
		n.RequireEmpty(t)
	})
}
