package weights_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAPutThatIsCancelledWhileItIsVerifiedPublishesNothing(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, f, box := newWorker(s, "a"), newFile(1, 8*kib), new(coretest.Box)
		putter := a.Open("putter", box, false)
		require.NoError(s, a.Handle(putter, &wire.Send{ID: 1, WantDone: true, Passes: []wire.Pass{f.pass()}}))
		places := coretest.Next[*wire.Reserved](s, box).Places
		for i, name := range []string{"a", "b"} {
			_, offset := places.At(i)
			copy(a.Bytes[offset:], coretest.Pattern(f.number, name, f.half))
		}

		// Under one lock, so that the check cannot end between the two.
		require.NoError(s, a.Handle(putter, &wire.Commit{ID: 1}, &wire.Cancel{ID: 1}))
		require.ErrorIs(s, coretest.Next[*wire.Progress](s, box).Failures[0].Error, wire.Cancelled)
		s.Settle()
		a.requireCached()
		a.EOF(putter)
		a.RequireEmpty(s)

		a.put(f).get(a.Client("runner"))
	})
}

func TestAPutOfOtherBytesLeavesTheGoodCopy(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := newWorker(s, "a")
		good, c := a.put(newFile(1, 8*kib)), a.Client("client")
		forged := good
		forged.number = 2
		requireError(s, c.Start(forged.pass()).Done(), wire.Invalid, "the bytes are corrupt")
		a.Churn()
		good.get(c)
	})
}

func TestAPutAnswersThoseWhoWaitForAPull(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		f, resume := a.put(newFile(1, 20*kib)), b.stallPulls()
		asked := f.ask(b.Client("runner"))
		b.put(f)
		held := asked.Expect(1)
		resume()
		held.Verify()
		status := b.Status()
		require.Equal(s, []int64{0, 20 * kib}, []int64{status.Cache.UsedBytes, status.Arena.UsedBytes})
	})
}

func TestACorruptCopyIsSkippedAndItsHolderRemovesIt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		bad, b := twoHosts(s)
		good := newWorker(s, "good")
		remotetest.Link(s, good.Worker, b.Worker)
		f := bad.put(newFile(1, 20*kib))
		good.put(f)
		bad.Bytes[bytes.Index(bad.Bytes, coretest.Pattern(1, "b", f.half))]++

		good.Stopped = true
		asked := f.ask(b.Client("runner"))
		require.ErrorIs(s, asked.Err(), coretest.ErrWaiting)
		require.EqualValues(s, 1, b.Status().Cache.Corrupt)
		bad.requireCached()
		good.Stopped = false
		s.Settle()
		asked.Expect(1)
	})
}

func TestWeightsCountTowardsAClientsLimit(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := newWorker(s, "a")
		f, c := a.put(newFile(1, kib)), a.Client("holder")
		c.TakeToTheLimit(func() ([]uint64, error) {
			asked := f.ask(c)
			if err := asked.Err(); err != nil {
				return nil, err
			}
			return []uint64{asked.Expect(1).ID}, nil
		})
	})
}
