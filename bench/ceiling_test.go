package bench

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCeilingMovesExactlyTheWorkload(t *testing.T) {
	for _, name := range []string{"token", "16x4KiB", "7x1001", "rows:7x1001", "1x300KiB", fileOf(t, 7001, 0, 3, 4096)} {
		w := mustParse(t, name, 256<<10)
		c := &ceiling{sources: &sources{host: make([]byte, w.extent())}, target: make([]byte, w.extent())}
		for i := range c.sources.host {
			c.sources.host[i] = byte(1 + i%251) // never zero, which is what the target has elsewhere
		}
		var want []byte
		for _, pass := range w.rotation(c.sources, false) {
			for _, source := range pass {
				want = append(want, source.Data...)
			}
		}
		require.Len(t, want, w.passes()*w.bytes)
		check := func(how string, rotate trial) {
			clear(c.target)
			passes, err := rotate(t.Context())
			require.NoError(t, err)
			require.Equal(t, w.passes(), passes)
			require.True(t, bytes.Equal(want, bytes.ReplaceAll(c.target, []byte{0}, nil)), "%s by %s", name, how)
		}
		for _, m := range c.methods(w) {
			check(m.name, m.rotate)
		}
		for _, threads := range []int{1, 3, 32} {
			shares, total := c.split(w, threads), 0
			for _, share := range shares {
				size := 0
				for _, move := range share {
					size += len(move.Src)
				}
				require.LessOrEqual(t, size, aligned(len(want)/threads+1), "%s on %d threads", name, threads)
				total += size
			}
			require.Equal(t, len(want), total, "%s on %d threads", name, threads)
			check("shares", onThreads(w, shares, plainCopy))
		}
	}
}
