package e2e

import (
	"fmt"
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
	listed, err := c.Keys(soon(t), "")
	require.NoError(t, err)
	require.Len(t, listed, 262_144)
	for i, key := range listed {
		if key != name(i) {
			t.Fatalf("key %d is listed as %s", i, key)
		}
	}

	send(t, c, keyed(name(0), 2, kib))
	fetch(t, c, a.at(name(0)), 2)
	require.NoError(t, c.Drop(soon(t), a.at(name(1))))
	send(t, c, keyed("new", 3, kib))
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
	refusedBy(t, submit(1024, 1, different), "jobs with 1024 combinations of channel, labels and weights, which is the limit")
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
