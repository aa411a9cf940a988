package cuda

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestMerge(t *testing.T) {
	host := []byte("abcdefgh")
	for name, c := range map[string]struct{ in, want []Copy }{
		"both sides touch": {
			[]Copy{{host[:2], 10, nil}, {host[2:3], 12, nil}, {host[3:6], 13, nil}},
			[]Copy{{host[:6], 10, nil}},
		},
		"an empty copy is no obstacle": {
			[]Copy{{nil, 0, nil}, {host[:2], 10, nil}, {host[5:5], 99, nil}, {host[2:4], 12, nil}},
			[]Copy{{host[:4], 10, nil}},
		},
		"a gap on the device": {
			[]Copy{{host[:2], 10, nil}, {host[2:4], 13, nil}},
			[]Copy{{host[:2], 10, nil}, {host[2:4], 13, nil}},
		},
		"a gap on the host": {
			[]Copy{{host[:2], 10, nil}, {host[3:5], 12, nil}},
			[]Copy{{host[:2], 10, nil}, {host[3:5], 12, nil}},
		},
		"the capacity ends": {
			[]Copy{{host[:2:3], 10, nil}, {host[2:4], 12, nil}},
			[]Copy{{host[:2], 10, nil}, {host[2:4], 12, nil}},
		},
	} {
		t.Run(name, func(t *testing.T) { require.Equal(t, c.want, Merge(c.in)) })
	}
}

func TestMergeMovesTheSameBytes(t *testing.T) {
	type move struct {
		host   *byte
		device Ptr
	}
	moves := func(copies []Copy) (all []move) {
		for _, c := range copies {
			for i := range c.Host {
				all = append(all, move{&c.Host[i], c.Device + Ptr(i)})
			}
		}
		return all
	}
	rapid.Check(t, func(t *rapid.T) {
		host, device := make([]byte, 256), Ptr(0)
		var copies []Copy
		for _, size := range rapid.SliceOfN(rapid.IntRange(0, 4), 0, 32).Draw(t, "sizes") {
			host = host[rapid.IntRange(0, 1).Draw(t, "host gap"):]
			device += Ptr(rapid.IntRange(0, 1).Draw(t, "device gap"))
			copies = append(copies, Copy{Host: host[:size], Device: device})
			host, device = host[size:], device+Ptr(size)
		}
		want := moves(copies)
		got := moves(Merge(copies))
		require.Len(t, got, len(want))
		for i := range want {
			require.True(t, want[i] == got[i], "byte %d", i)
		}
	})
}
