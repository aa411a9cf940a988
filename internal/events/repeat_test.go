package events

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAStateThatTheWorkerRepeatsIsNoError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := New(1)
		defer h.Close(nil)
		var pass Operation
		h.Receive(&pass, Pass{}, time.Now())
		for range 2 {
			h.Note(wire.KindNodeStageSetChanged, Say("", "graphs", "1"))
			h.Submit(&pass, wire.KindRequestQueued, time.Now(), nil)
			time.Sleep(flushEvery + 1)
		}
		time.Sleep(2 * healthEvery)

		kinds := make(map[string]int)
		for _, e := range replay(t, h, "") {
			kinds[e.Kind]++
		}
		require.Zero(t, kinds["events.reducer_error"])
		require.Equal(t, 1, kinds["node.stage_set_changed"])
		require.Equal(t, 1, kinds["request.queued"])
		status := h.Status()
		require.Zero(t, status.Lost[wire.ClassState])
		require.EqualValues(t, 2, status.Coalesced[wire.ClassState])
	})
}
