package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestChannelsAreLimited(t *testing.T) {
	p := newPool(cappedHost(t), anyPort, "")
	a, near, far := p.member("a", p.token("")), p.worker("near"), p.join("far")
	c := a.dial("writer")
	sendEach(t, c, 65_536, func(i int) client.Message { return toChannel("a/c", i) })
	const refusal = `worker "a" has 65536 channels, which is the limit`
	for _, from := range []*client.Client{c, near.dial("writer"), far.dial("writer")} {
		refusedBy(t, from.Send(soon(t), message("a/new", 1, kib)), refusal)
		send(t, from, toChannel("a/c1"))
	}
	_, err := c.Recv(soon(t), "new")
	refusedBy(t, err, refusal)

	status := a.status()
	require.Len(t, status.Channels, 10_000)
	require.Contains(t, status.Warnings, "only 10000 of the 65536 channels are listed")
	for _, w := range []*worker{a, near, far} {
		w.awaitUsed(0)
	}
	consume(t, c, "c0", 0)
	a.stillServes()
}

func TestKeysAreLimited(t *testing.T) {
	a := cappedHost(t).worker("a")
	c := a.dial("writer")
	// With names this long, a status that listed them all would not fit a frame.
	name := func(i int) string { return fmt.Sprintf("%0255d", i) }
	sendEach(t, c, 262_144, func(i int) client.Message { return client.Message{Key: name(i)} })
	const refusal = `worker "a" has 262144 keys, which is the limit`
	refusedBy(t, c.Send(soon(t), keyed("new", 1, kib)), refusal)
	_, err := c.Await(soon(t), "a/new")
	refusedBy(t, err, refusal)
	require.Zero(t, a.status().Arena.UsedBytes)

	send(t, c, keyed(name(0), 2, kib))
	fetch(t, c, a.at(name(0)), 2)
	require.NoError(t, c.Drop(soon(t), a.at(name(1))))
	send(t, c, keyed("new", 3, kib))
	a.stillServes()
}

func TestQueuedPassesAreLimitedOverAllChannels(t *testing.T) {
	h := cappedHost(t)
	a, b := h.worker("a"), h.worker("b")
	c := a.dial("writer")
	sendEach(t, c, 262_144, func(int) client.Message { return toChannel("a/x") })
	require.ErrorContains(t, c.TrySend(soon(t), toChannel("a/x")), "channel a/x is at its limit: 262144 unfinished passes")
	sendEach(t, c, 262_144, func(int) client.Message { return toChannel("a/y") })
	for _, from := range []*client.Client{c, b.dial("writer")} {
		refusedBy(t, from.Send(soon(t), toChannel("a/z")), "has 524288 unfinished passes, and 1 more would be above the limit of 524288")
	}
	consume(t, c, "x", 0)
	a.stillServes()
}

// Metadata lies outside the arena, so the arena's size would never stop it.
func TestDescriptionsHoldAChannelsSendersBackAndAreLimited(t *testing.T) {
	h := cappedHost(t)
	a, b := h.worker("a"), h.worker("b")
	c, other := a.dial("writer"), b.dial("writer")
	heavy := withMetadata(toChannel("a/x"), 30*mib)
	for range 2 {
		send(t, c, heavy)
	}
	require.ErrorContains(t, c.TrySend(soon(t), heavy), "the descriptions of 2 unfinished passes take 60 MiB of 64 MiB")
	waiting := c.Start(soon(t), heavy)
	a.awaitWaitingSends(1)
	consume(t, c, "x", 0)
	require.NoError(t, waiting.Accepted(soon(t)))

	for i := range 6 {
		heavy.To = []string{fmt.Sprint("a/c", i)}
		send(t, []*client.Client{c, other}[i%2], heavy)
	}
	heavy.To = []string{"a/last"}
	for i, from := range []*client.Client{c, other} {
		refusedBy(t, from.Send(soon(t), heavy), "take 240 MiB, and 30 MiB more would be above the limit of 256 MiB")
		consume(t, c, fmt.Sprint("c", i), 0)
		send(t, from, heavy)
	}
	a.stillServes()
}

func TestJobsAreLimited(t *testing.T) {
	a := cappedHost(t).worker("a")
	b := a.greeted()
	submit := func(first, count int, channel func(i int) string) error {
		for i := first; i < first+count; i++ {
			order := &wire.Job{ID: uint64(i + 1), Demand: wire.Demand{Channel: channel(i), Labels: [][]string{{"missing"}}}, Patience: wire.Microseconds(4 * waitLimit)}
			b.Queue(&wire.Send{ID: order.ID, Pulled: true, Passes: []wire.Pass{{Enclosed: wire.Append(nil, order)}}}, nil)
			b.Post(&wire.Commit{ID: order.ID})
		}
		for range count {
			if progress := askFor[*wire.Progress](b); progress.Error.Code != "" {
				return progress.Error
			}
		}
		return nil
	}
	different, same := func(i int) string { return fmt.Sprint("c", i) }, func(int) string { return "c0" }
	require.NoError(t, submit(0, 1024, different))
	refusedBy(t, submit(1024, 1, different), "jobs with 1024 combinations of channel and labels, which is the limit")
	a.stillServes()

	a.kill() // with so many combinations, the senders of one would wait
	a = a.host.worker("a")
	b = a.greeted()
	require.NoError(t, submit(0, 65_536, same))
	refusedBy(t, submit(1<<20, 1, same), "owns 65536 unfinished jobs, which is the limit")
	a.stillServes()
}

func TestFailedJoinsAreLimitedAndMembersStillReturn(t *testing.T) {
	p := newPool(cappedHost(t), anyPort, "")
	member, good := p.join("member"), p.token("")
	wrong := altered(t, good, func(t *state.Token) { t.Secret[0]++ })
	for range 20 {
		p.member("a", wrong).exits(1).complains("not one of this pool's")
	}
	late := p.member("a", good)
	late.stderr.await(t, "20 joins from 127.0.0.1 have failed within a minute, which is the limit")
	late.kill()

	member.kill()
	member.host.member("member", "").stillServes()
	p.awaitWorkers("member=available")
}

func TestWhatAClientWaitsForIsLimited(t *testing.T) {
	a := cappedHost(t).worker("a")
	b := a.greeted()
	for i := range uint64(65_537) {
		b.Queue(&wire.Recv{ID: i + 1, Channel: "x"}, nil)
	}
	b.Flush()
	refusedBy(t, askFor[*wire.Reply](b).Error, "has 65536 calls waiting, which is the limit")

	b = a.greeted()
	names := slices.Repeat([]string{strings.Repeat("n", 4096)}, 7680)
	for i := range uint64(5) {
		b.Post(&wire.Fetch{ID: i + 1, Address: "a/k", Names: names, Wait: true})
	}
	reply := askFor[*wire.Reply](b)
	refusedBy(t, reply.Error, "above the limit of 128 MiB")
	require.EqualValues(t, 5, reply.ID)
	a.stillServes()
}
