package remote_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	kib    = 1 << 10
	pulled = 20 * kib // too large to come with its descriptors
)

var (
	pass  = coretest.Pass
	keyed = coretest.Keyed
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// acrossHosts runs a script with two workers of different hosts. It must leave nothing behind.
func acrossHosts(t *testing.T, script func(s *coretest.Script, a, b *remotetest.Worker)) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := remotetest.NewWorker(s, "a"), remotetest.NewWorker(s, "b")
		remotetest.Link(s, a, b)
		script(s, a, b)
		s.RequireIdle()
	})
}

// stallPulls keeps a worker's pulls writing, even after they are cancelled, until resume is called.
func stallPulls(s *coretest.Script, w *remotetest.Worker) (resume func()) {
	stall, end := context.WithCancel(s.Context())
	w.BeforePull = func(ctx context.Context) error {
		<-stall.Done()
		return ctx.Err()
	}
	return func() {
		end()
		s.Settle()
	}
}

// fill leaves a worker's arena too little room for a pull, until empty is called.
func fill(w *remotetest.Worker) (empty func()) {
	keeper := w.Client("keeper")
	keeper.Send(pass(w.At("own"), 99, 48*kib))
	keeper.Post(&wire.End{Delivery: keeper.Recv("own", 99).ID, Verdict: wire.Finish})
	return keeper.Die
}

func used(w *remotetest.Worker) int { return int(w.Status().Arena.UsedBytes) }

func withTTL(p wire.Pass, ttl time.Duration) wire.Pass {
	p.TTL = wire.Microseconds(ttl)
	return p
}

func TestTheSendersCopyGoesOnceItHasBeenPulled(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		sent := a.Client("writer").Start(pass("b/x", 1, pulled, 0, 64))
		require.ErrorIs(s, sent.Err(), coretest.ErrWaiting)
		require.Equal(s, []int{pulled + 64, pulled + 64}, []int{used(a), used(b)})

		resume()
		require.NoError(s, sent.Err())
		require.Zero(s, used(a))
		a.Churn()
		require.ErrorIs(s, sent.Done(), coretest.ErrWaiting)
		b.Client("reader").Consume("x", 1)
		require.NoError(s, sent.Done())
	})
}

func TestAFanOutCrossesOnce(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		sent := a.Client("writer").Start(pass("b/x b/y b/z", 1, pulled))
		resume()
		require.EqualValues(s, pulled, b.Status().BytesPulled)
		require.Equal(s, pulled, used(b))
		for _, channel := range []string{"x", "y", "z"} {
			b.Client("reader").Consume(channel, 1)
			b.Churn()
		}
		require.NoError(s, sent.Done())
	})
}

func TestAFanOutsPullOutlivesOneOfItsDestinations(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		sent, reader := a.Client("writer").Start(pass("b/x b/y", 1, pulled)), b.Client("reader")
		require.Equal(s, 1, reader.Call(&wire.Purge{Address: "b/x"}).Reply.Count)
		resume()
		reader.Consume("y", 1)
		require.ErrorIs(s, sent.Done(), wire.Purged)
		require.Len(s, sent.Progress.Failures, 1)
	})
}

func TestAPassIsWithdrawnAtEachStageOfItsPull(t *testing.T) {
	// Each stage returns what ends it, after the pass has been withdrawn.
	stages := map[string]func(s *coretest.Script, writer *coretest.Client, b *remotetest.Worker) (end func()){
		"behind another": func(_ *coretest.Script, writer *coretest.Client, b *remotetest.Worker) func() {
			empty := fill(b)
			ahead := writer.Start(pass("b/x", 7, pulled))
			return func() {
				_ = ahead.Cancel()
				empty()
			}
		},
		"waiting for room": func(_ *coretest.Script, _ *coretest.Client, b *remotetest.Worker) func() { return fill(b) },
		"being pulled": func(s *coretest.Script, _ *coretest.Client, b *remotetest.Worker) func() {
			resume := stallPulls(s, b)
			return func() {
				require.Equal(s, pulled, used(b), "the space stays while the transport may write to it")
				resume()
			}
		},
		"in its channel": func(*coretest.Script, *coretest.Client, *remotetest.Worker) func() { return func() {} },
	}
	for name, begin := range stages {
		for _, how := range []wire.Code{wire.Cancelled, wire.Expired, wire.Purged} {
			t.Run(name+", "+string(how), func(t *testing.T) {
				acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
					writer := a.Client("writer")
					end := begin(s, writer, b)
					sent := writer.Start(withTTL(pass("b/x", 1, pulled), time.Second))
					switch how {
					case wire.Cancelled:
						_ = sent.Cancel()
					case wire.Expired:
						s.Sleep(time.Second)
					default:
						writer.Call(&wire.Purge{Address: "b/x"})
					}
					require.ErrorIs(s, sent.Done(), how)
					end()
					s.RequireIdle()

					writer.Send(pass("b/x", 2, pulled))
					b.Client("reader").Consume("x", 2)
				})
			})
		}
	}
}

func TestATTLRunsDuringThePull(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		sent := a.Client("writer").Start(withTTL(pass("b/x", 1, pulled), time.Second))
		s.Sleep(600 * time.Millisecond)
		resume()
		require.NoError(s, sent.Err())
		s.Sleep(400 * time.Millisecond)
		require.ErrorIs(s, sent.Done(), wire.Expired)
	})
}

func TestASmallPassOvertakesAPullOnlyToAnotherChannel(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		writer, reader := a.Client("writer"), b.Client("reader")
		writer.Start(pass("b/x", 1, pulled))
		behind := writer.Start(pass("b/x", 2, 8))
		writer.Send(pass("b/y", 3, 8))
		reader.Consume("y", 3)
		require.ErrorIs(s, behind.Err(), coretest.ErrWaiting)
		resume()
		reader.Consume("x", 1, 2)
	})
}

func TestAFullHostHoldsItsSenderBackAndNamesTheClientThere(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		empty, writer := fill(b), a.Client("writer")
		require.ErrorIs(s, writer.TrySend(pass("b/x", 1, pulled)), wire.Full)
		waiting, givenUp := writer.Start(pass("b/x", 2, pulled)), writer.Start(pass("b/y", 3, pulled))
		require.ErrorContains(s, writer.TrySend(pass("b/x", 4, 8)), "an earlier pass is waiting for room")
		require.Equal(s, 2, b.Status().WaitingSends)

		s.Sleep(200 * time.Millisecond)
		b.Stopped = true // so that the first answer is its own worker's
		require.ErrorContains(s, givenUp.Cancel(), "client keeper")
		b.Stopped = false
		s.Settle()
		empty()
		require.NoError(s, waiting.Err())
		b.Client("reader").Consume("x", 2)
	})
}

func TestAPullThatFailsDeliversNothingAndSparesTheNext(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		writer := a.Client("writer")
		b.BeforePull = func(context.Context) error { return errors.New("connection reset") }
		err := writer.Start(pass("b/x", 1, pulled)).Done()
		require.ErrorIs(s, err, wire.Lost)
		require.ErrorContains(s, err, `could not pull the bytes from worker "a": connection reset`)
		b.BeforePull = nil
		writer.Send(pass("b/x", 2, pulled))
		b.Client("reader").Consume("x", 2)
	})
}

func TestOnlyWhatHasBeenPulledOutlivesItsSendersWorker(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		writer := a.Client("writer")
		writer.Send(pass("b/x", 1, pulled))
		resume := stallPulls(s, b)
		writer.Start(pass("b/x", 2, pulled))
		a.Kill()
		resume()
		b.Client("reader").Consume("x", 1)
	})
}

func TestADrainWaitsForAPullThatHasBegun(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		resume := stallPulls(s, b)
		sent := a.Client("writer").Start(pass("b/x", 1, pulled))
		b.Drain()
		_, others := b.Unfinished()
		require.Equal(s, 1, others)
		resume()
		b.Client("reader").Consume("x", 1)
		require.NoError(s, sent.Done())
	})
}

func TestAFetchThatIsCancelledDuringItsPullLeavesTheKey(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		a.Client("writer").Send(keyed("k", 1, pulled))
		resume, reader := stallPulls(s, b), b.Client("reader")
		require.ErrorIs(s, reader.Call(&wire.Fetch{Address: "a/k"}).Cancel(), wire.Cancelled)
		resume()
		require.Zero(s, used(b))
		reader.Call(&wire.Fetch{Address: "a/k"}).Expect(1).Close()
		require.NoError(s, reader.Call(&wire.Drop{Address: "a/k"}).Err())
	})
}
