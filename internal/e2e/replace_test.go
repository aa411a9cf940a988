package e2e

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAReplacementUnderLoadIsAtomic(t *testing.T) {
	t.Run("on one host", func(t *testing.T) {
		h := newHost(t)
		replaceUnderLoad(t, h.worker("a"), h.worker("b"), h.worker("c"))
	})
	t.Run("in a pool", func(t *testing.T) {
		p := newPool(newHost(t), anyPort, "")
		replaceUnderLoad(t, p.join("a"), p.join("b"), p.join("c"))
	})
}

func replaceUnderLoad(t *testing.T, a, b, c *worker) {
	h := a.host
	h.writeVersion(1, "[{nodes: [p, q], workers: a}, {nodes: r, workers: [b, c]}]", "p", "q", "r")
	h.writeVersion(2, "[{nodes: r, workers: [c, b], group: 2}, {nodes: [p, q], workers: a}]", "r", "q", "p")
	h.writeVersion(3, "[{nodes: [p, q], workers: a}, {nodes: r, workers: b}]", "q", "p", "r")
	h.writeVersion(4, "[{nodes: p, workers: a}, {nodes: [q, r], workers: b}]", "p", "r", "q")
	onA, onB, onC := a.stamp(nil, "p", "q"), b.stamp(nil, "q", "r"), c.stamp(nil, "r")
	h.run("graph deploy v1 --wait")

	const each = 4
	var latest [3 * each]atomic.Int64
	var done atomic.Bool
	var load sync.WaitGroup
	defer load.Wait()
	defer done.Store(true)
	for i, w := range []*worker{a, b, c} {
		w.awaitGraphReady()
		conn := w.dial("load")
		for j := range each {
			load.Go(func() {
				for last := &latest[i*each+j]; !done.Load(); {
					s, err := askForStamps(soon(t), conn, "")
					if !assert.NoError(t, err) {
						return
					}
					got, err := collect(s, -1)
					if !assert.NoError(t, err) || !assert.Zero(t, got["x"][0]%111, "it ran in two versions") ||
						!assert.GreaterOrEqual(t, got["x"][0], last.Swap(got["x"][0]), "it ran in an older version") {
						return
					}
				}
			})
		}
	}
	for version := int64(1); version <= 4; version++ {
		h.run(fmt.Sprintf("graph deploy v%d --replace --wait", version))
		for i := range latest {
			eventually(t, "every client has the version", func() (bool, any) { return latest[i].Load() == 111*version || t.Failed(), latest[i].Load() })
		}
	}
	require.NoError(t, onC.ended(), "it returns once the last instance with its node is gone")
	done.Store(true)
	load.Wait()
	awaitNoRequests(a, b, c)
	for _, s := range []*stamper{onA, onB} {
		eventually(t, "a runner was told that its requests are gone", func() (bool, any) { _, live := s.report(); return live == 0, live })
	}
	h.run("graph remove g")
	require.NoError(t, onA.ended())
	require.NoError(t, onB.ended())
	c.await("has no graph", func(s *client.Status) bool { return len(s.Graphs) == 0 })
}

func TestTheOldGraphServesUntilItsReplacementIsReadyAndThenFinishes(t *testing.T) {
	h := newHost(t)
	a, b, hold := h.worker("a"), h.worker("b"), make(chan struct{})
	h.writeVersion(1, "[{nodes: p, workers: a}, {nodes: old, workers: b}]", "p", "old")
	h.writeVersion(2, "[{nodes: p, workers: a}, {nodes: q, workers: absent}]", "p", "q")
	h.writeVersion(3, "[{nodes: p, workers: a}, {nodes: q, workers: b}]", "p", "q")
	a.stamp(nil, "p")
	old := b.stamp(hold, "old")
	h.run("graph deploy v1 --wait")
	h.start("graph deploy v2").exits(1).complains("replace it")
	require.NoError(t, a.dial("operator").Replace(soon(t), h.read("v2")))
	require.Contains(t, h.run("graph list"), `its replacement waits: worker "absent" is not running`)
	require.Contains(t, h.run("graph deploy v3 --replace"), `its replacement waits: node "q" has no runner on worker "b"`)
	require.EqualValues(t, 11, b.stamps("")())

	a.kill()
	a = h.worker("a")
	a.stamp(nil, "p")
	a.await("has the old graph again", func(s *client.Status) bool { return len(s.Graphs) == 1 && s.Graphs[0].Ready })
	held := a.stamps("hold")
	b.stamp(nil, "q")
	a.awaitGraphReady()
	b.awaitGraphReady()
	require.EqualValues(t, 33, a.stamps("")())
	close(hold)
	require.EqualValues(t, 11, held())
	require.NoError(t, old.ended())
	awaitNoRequests(a, b)
}

func TestRanksTakeTheStepsOfBothInstancesInOneOrder(t *testing.T) {
	h := newHost(t)
	a, b, hold := h.worker("a"), h.worker("b"), make(chan struct{})
	h.writeVersion(1, "[{nodes: [p, q], workers: [a, b], group: 2}]", "p", "q")
	h.writeVersion(2, "[{nodes: q, workers: [a, b], group: 2}]", "q")
	a.stamp(nil, "p")
	b.stamp(hold, "p")
	leader, follower := a.stamp(nil, "q"), b.stamp(nil, "q")
	leads := func(steps int) {
		eventually(t, "the leader is ahead", func() (bool, any) { seen, _ := leader.report(); return len(seen) == steps, seen })
	}
	h.run("graph deploy v1 --wait")
	first := a.stamps("hold")
	leads(1)
	h.run("graph deploy v2 --replace --wait")
	second := a.stamps("")
	leads(2)
	time.Sleep(moment)
	close(hold)
	require.Equal(t, []int64{11, 2}, []int64{first(), second()})
	want, _ := leader.report()
	got, _ := follower.report()
	require.Equal(t, want, got)
}
