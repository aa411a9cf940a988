package e2e

import (
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func (w *worker) awaitState(state string) {
	w.t.Helper()
	w.await("it is "+state, func(s *client.Status) bool { return s.State == state })
}

func TestDrainUnderLoadLosesNoAcceptedPass(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, to, drained string }{
		{"one worker", "a", "a"}, {"the producer's worker", "b", "a"}, {"the consumer's worker", "b", "b"}, {"both", "b", "ab"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHost(t)
			workers := map[string]*worker{"a": h.worker("a", "--channel-limit", "256KiB"), "b": h.worker("b")}
			var accepted, received sync.Map
			var numbers, count atomic.Int64
			var running sync.WaitGroup
			for range 3 {
				producer := workers["a"].dial("producer")
				running.Go(func() {
					for {
						number := int(numbers.Add(1))
						err := producer.Send(soon(t), message(c.to+"/inbox", number, 4*kib))
						if err != nil {
							assert.True(t, errors.Is(err, client.ErrUnavailable) || errors.Is(err, client.ErrLost), err)
							return
						}
						accepted.Store(number, true)
					}
				})
			}
			for range 2 {
				consumer := workers[c.to].dial("consumer")
				running.Go(func() {
					for {
						p, err := consumer.Recv(t.Context(), "inbox")
						if err != nil {
							return
						}
						assert.NoError(t, verify(p))
						_, twice := received.Swap(numberOf(p), true)
						assert.False(t, twice)
						count.Add(1)
						time.Sleep(time.Millisecond) // so that the channel is full when the drain begins
						_ = p.Close()
					}
				})
			}
			eventually(t, "the load runs", func() (bool, any) { return count.Load() > 100, count.Load() })
			for _, name := range c.drained {
				workers[string(name)].signal(syscall.SIGTERM)
			}
			for _, name := range c.drained {
				workers[string(name)].exits(0)
			}
			workers["b"].kill()
			running.Wait()
			accepted.Range(func(number, _ any) bool {
				_, ok := received.Load(number)
				return assert.True(t, ok, "pass %d was accepted and never delivered", number)
			})
		})
	}
}

func TestDrainRefusesNewPassesAndServesLateConsumers(t *testing.T) {
	h := newHost(t)
	a, b, c := h.worker("a"), h.worker("b"), h.worker("c")
	local, remote := a.dial("local"), b.dial("remote")
	first, second := submit(t, local, message("a/inbox", 1, kib)), submit(t, remote, message("a/inbox", 2, kib))
	send(t, local, keyed("kept", 3, kib))

	drain := h.start("drain --worker a --json")
	a.awaitState("draining")
	require.ErrorIs(t, local.Send(soon(t), message("b/inbox", 4, kib)), client.ErrUnavailable)
	require.ErrorIs(t, c.dial("stranger").Send(soon(t), message("a/inbox", 5, kib)), client.ErrUnavailable)
	require.ErrorIs(t, remote.Send(soon(t), message("a/inbox", 6, kib)), client.ErrUnavailable)
	staged := b.status().PassesStaged
	require.ErrorContains(t, remote.Send(soon(t), message("a/inbox", 7, mib)), `worker "a" is draining`)
	require.Equal(t, staged, b.status().PassesStaged, "a peer that has been told copies nothing more for it")
	drain.keepsRunning()

	consume(t, a.dial("late"), "inbox", 1, 2)
	require.NoError(t, errors.Join(first.Done(soon(t)), second.Done(soon(t))))
	var report wire.DrainReport
	require.NoError(t, json.Unmarshal([]byte(drain.exits(0).stdout.String()), &report))
	require.True(t, report.Clean)
	require.Equal(t, "kept", report.Keys[0].Name)
	a.exits(0)
	awaitEmpty(b, c)
}

func TestDrainReportsWhatWasLeftAtItsDeadline(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	producer := a.dial("producer")
	stuck := submit(t, producer, message("a/stuck", 1, kib), message("a/stuck", 2, kib), message("b/elsewhere", 3, kib))

	var report wire.DrainReport
	require.NoError(t, json.Unmarshal([]byte(h.start("drain --worker a --json --timeout 100ms").exits(1).stdout.String()), &report))
	require.False(t, report.Clean)
	require.Len(t, report.Channels, 1)
	require.Equal(t, []any{"stuck", 2, 1}, []any{report.Channels[0].Name, report.Channels[0].Depth, report.Outgoing})
	a.exits(1).complains("stuck")
	require.ErrorIs(t, stuck.Done(soon(t)), client.ErrLost)
	awaitEmpty(b)
}

func TestReloadWithDrainHoldsNewPassesBack(t *testing.T) {
	h := newHost(t)
	h.write("a.yaml", []byte("channel-limit: 1MiB\n"))
	a := h.worker("a", "--config", "a.yaml")
	c := a.dial("client")
	send(t, c, message("a/inbox", 1, kib))

	h.write("a.yaml", []byte("channel-limit: 1KiB\n"))
	h.start("reload --worker a --drain --timeout 50ms").exits(1)
	send(t, c, message("a/inbox", 2, kib)) // it has resumed, with the old limit

	reload := h.start("reload --worker a --drain")
	eventually(t, "sends are held back", func() (bool, any) {
		err := c.TrySend(soon(t), keyed("probe", 0, 1))
		return errors.Is(err, client.ErrFull), err
	})
	held := background(t, func() error { return c.Send(soon(t), message("a/inbox", 3, kib)) })
	a.awaitWaitingSends(1)
	consume(t, c, "inbox", 1, 2)
	reload.exits(0)
	require.NoError(t, held())
	require.ErrorIs(t, c.TrySend(soon(t), message("a/inbox", 4, kib)), client.ErrFull)
	consume(t, c, "inbox", 3)
}
