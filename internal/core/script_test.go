package core_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const kib = 1 << 10

var (
	pass  = coretest.Pass
	keyed = coretest.Keyed
)

// linked starts two workers of one host.
func linked(s *coretest.Script) (a, b *coretest.Worker) {
	a, b = s.Worker("a"), s.Worker("b")
	s.Link(a, b)
	return a, b
}

// onBothPaths runs a script within one worker, and again between two. It must leave nothing behind.
func onBothPaths(t *testing.T, script func(s *coretest.Script, from, to *coretest.Worker)) {
	t.Run("one worker", func(t *testing.T) {
		coretest.Run(t, func(s *coretest.Script) {
			a := s.Worker("a")
			script(s, a, a)
			s.RequireIdle()
		})
	})
	t.Run("through a peer", func(t *testing.T) {
		coretest.Run(t, func(s *coretest.Script) {
			a, b := linked(s)
			script(s, a, b)
			s.RequireIdle()
		})
	})
}

func withTTL(p wire.Pass, ttl time.Duration) wire.Pass {
	p.TTL = wire.Microseconds(ttl)
	return p
}

func used(w *coretest.Worker) int { return int(w.Status().Arena.UsedBytes) }

// heldBy adds up the bytes of the holders whose names start so.
func heldBy(w *coretest.Worker, name string) (bytes int) {
	for _, h := range w.Status().Holders {
		if strings.HasPrefix(h.Name, name) {
			bytes += int(h.Bytes)
		}
	}
	return bytes
}

// requireError checks the kind of an error, and that it has the text.
func requireError(t require.TestingT, err error, code wire.Code, text string) {
	require.ErrorContains(t, err, text)
	require.ErrorIs(t, err, code)
}
