package core_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestReplacingAKeyOrItsTTLNeverTouchesAReader(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		writer, reader := from.Client("writer"), to.Client("reader")
		replaced := writer.Send(keyed("k", 1, 8*kib))
		first := reader.Call(&wire.Fetch{Address: "a/k"}).Expect(1)
		expired := writer.Send(withTTL(keyed("k", 2, 8*kib), 2*time.Second))
		second := reader.Call(&wire.Fetch{Address: "a/k"}).Expect(2)
		require.NoError(s, replaced.Done())

		s.Sleep(2 * time.Second)
		require.ErrorIs(s, expired.Done(), wire.Expired)
		require.Empty(s, from.Status().Keys)
		from.Churn()
		first.Close()
		second.Close()
	})
}

func TestTheTTLOfAReplacedValueSparesTheNewOne(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		c := s.Worker("a").Client("both")
		c.Send(withTTL(keyed("k", 1, kib), time.Second))
		c.Send(keyed("k", 2, kib))
		s.Sleep(2 * time.Second)
		c.Call(&wire.Fetch{Address: "a/k"}).Expect(2)
	})
}

func TestASentAndKeptTensorIsFreedInEitherOrder(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		writer, reader := a.Client("writer"), b.Client("reader")
		for i := range 10_000 {
			both := pass("b/x", i, kib)
			both.Key = "k"
			writer.Send(both)
			p := reader.Recv("x", i)
			if i%2 == 0 {
				require.NoError(s, writer.Call(&wire.Drop{Address: "a/k"}).Err())
				require.Equal(s, kib, heldBy(a, "worker b"))
				p.Close()
			} else {
				p.Close()
				require.Equal(s, kib, heldBy(a, "key k"))
				reader.Call(&wire.Fetch{Address: "a/k"}).Expect(i).Close()
				require.NoError(s, writer.Call(&wire.Drop{Address: "a/k"}).Err())
			}
			require.Zero(s, used(a))
		}
		s.RequireIdle()
	})
}

func TestAMissNamesTheKeyThatWasMeant(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		onA, onB := a.Client("reader"), b.Client("writer")
		onB.Send(keyed("a/k", 1, 8), keyed("b/own", 2, 8), keyed("plain", 3, 8), keyed("gone/k", 4, 8))
		for _, miss := range []struct {
			from           *coretest.Client
			address, meant string
		}{
			{onB, "a/k", "b/a/k"},
			{onB, "gone/k", "b/gone/k"},
			{onB, "b/own", "b/b/own"},
			{onB, "b/b/plain", "b/plain"},
			{onA, "b/own", "b/b/own"},
			{onA, "b/k", "b/a/k"},
		} {
			hint := `did you mean "` + miss.meant + `"?`
			require.ErrorContains(s, miss.from.Call(&wire.Fetch{Address: miss.address}).Err(), hint)
			require.ErrorContains(s, miss.from.Call(&wire.Drop{Address: miss.address}).Err(), hint)
			if miss.from == onB {
				require.ErrorContains(s, onB.Call(&wire.Fetch{Address: miss.address, Wait: true}).Cancel(), hint)
			}
		}
		require.EqualError(s, onB.Call(&wire.Fetch{Address: "a/other"}).Err(), `worker "a" has no key "other"`)
	})
}
