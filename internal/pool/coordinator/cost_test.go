package coordinator

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// bytesPutSince adds up what an etcd that is never compacted keeps of the puts after a revision.
func bytesPutSince(t *testing.T, client *clientv3.Client, revision int64) (size int) {
	last, err := client.Put(t.Context(), "/last", "")
	require.NoError(t, err)
	for news := range client.Watch(t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		require.NoError(t, news.Err())
		for _, event := range news.Events {
			size += len(event.Kv.Key) + len(event.Kv.Value)
			if event.Kv.ModRevision == last.Header.Revision {
				return size
			}
		}
	}
	return size
}

func TestAJobCostsLittleHoweverManyAreRemembered(t *testing.T) {
	t.Parallel()
	c, err := Start(t.Context(), Config{Listen: "127.0.0.1:0", State: t.TempDir(), Log: quiet})
	require.NoError(t, err)
	defer c.Close()
	record := func(states ...wire.JobStatus) {
		decide := func(s *state.State) ([]state.Event, error) { return s.Record("a", states) }
		require.NoError(t, c.log.append(t.Context(), "worker a", decide))
	}
	job := func(number int) wire.JobStatus {
		return wire.JobStatus{
			ID: fmt.Sprint("a/12345678-", number), State: wire.JobCompleted, Demand: wire.Demand{Channel: "work"},
			Attempt: 1, Worker: "b", Runner: "runner#1", Submitted: time.Now(), Ended: time.Now(),
		}
	}
	// idle lets as many events pass as make the leader think of a snapshot, which write little themselves.
	idle := func() {
		nothing := make([]state.Event, maxAppend)
		for i := range nothing {
			nothing[i] = state.EdgeDeleted{}
		}
		for range compactEvery / maxAppend {
			decide := func(*state.State) ([]state.Event, error) { return nothing, nil }
			require.NoError(t, c.log.append(t.Context(), "", decide))
		}
	}
	const remembered, jobs = 4096, 200
	for first := 0; first < remembered; first += state.MaxTaskBatch {
		batch := make([]wire.JobStatus, state.MaxTaskBatch)
		for i := range batch {
			batch[i] = job(first + i)
		}
		record(batch...)
	}
	settled := func() bool {
		s, _ := c.log.current()
		for _, task := range s.Tasks {
			if len(task.Saga) < 2 {
				return false
			}
		}
		return true
	}
	require.Eventually(t, settled, time.Minute, sagaEvery)
	idle()
	var revision int64
	require.Eventually(t, func() bool {
		got, err := c.log.client.Get(t.Context(), c.log.prefix+"snapshot")
		if err == nil && got.Count > 0 {
			revision = got.Header.Revision
		}
		return revision > 0
	}, time.Minute, sagaEvery)

	idle()
	for i := range jobs {
		record(job(remembered + i))
	}
	require.Eventually(t, settled, time.Minute, sagaEvery)
	require.Less(t, bytesPutSince(t, c.log.client, revision)/jobs, 2500, "bytes for a job")
}
