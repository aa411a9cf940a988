package coordinator

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

var quiet = slog.New(slog.DiscardHandler)

func embedded(t *testing.T) *clientv3.Client {
	t.Parallel()
	client, closeEtcd, err := embedEtcd(t.Context(), t.TempDir(), quiet)
	require.NoError(t, err)
	t.Cleanup(closeEtcd)
	return client
}

func open(t *testing.T, client *clientv3.Client) *eventLog {
	l, _, err := openLog(t.Context(), client, "/")
	require.NoError(t, err)
	return l
}

// oneMore makes a token whose id depends on the state, so that a decision on a stale one shows.
func oneMore(s *state.State) ([]state.Event, error) {
	return []state.Event{state.TokenCreated{Grant: state.Grant{ID: fmt.Sprint(len(s.Tokens))}}}, nil
}

func everything(t *testing.T, client *clientv3.Client, prefix string) map[string]string {
	got, err := client.Get(t.Context(), prefix, clientv3.WithPrefix())
	require.NoError(t, err)
	pairs := make(map[string]string)
	for _, pair := range got.Kvs {
		pairs[string(pair.Key)] = string(pair.Value)
	}
	return pairs
}

func lead(t *testing.T, client *clientv3.Client) clientv3.Cmp {
	put, err := client.Put(t.Context(), "leader", "")
	require.NoError(t, err)
	return clientv3.Compare(clientv3.ModRevision("leader"), "=", put.Header.Revision)
}

func TestWritersThatRaceMakeOneLog(t *testing.T) {
	client := embedded(t)
	var writers sync.WaitGroup
	for range 3 {
		l := open(t, client)
		writers.Go(func() {
			for range 20 {
				assert.NoError(t, l.append(t.Context(), "test", oneMore))
			}
		})
	}
	writers.Wait()
	s, _ := open(t, client).current()
	require.EqualValues(t, 60, s.Index)
	require.Len(t, s.Tokens, 60)
}

func TestASnapshotAndTheTailRestoreTheState(t *testing.T) {
	client := embedded(t)
	l, behind, fence := open(t, client), open(t, client), lead(t, client)
	for round := range 2 {
		large := state.InstanceCreated{Instance: state.Instance{Name: fmt.Sprint(round), Source: make([]byte, partSize/2)}}
		require.NoError(t, l.append(t.Context(), "test", func(*state.State) ([]state.Event, error) { return []state.Event{large}, nil }))
		s, _ := l.current()
		require.NoError(t, l.append(t.Context(), "test", oneMore))
		require.NoError(t, l.compact(t.Context(), s, fence))
	}
	require.Len(t, everything(t, client, "/log/"), 1)
	require.Len(t, everything(t, client, "/snapshots/"), 2, "the parts of the last")
	require.NoError(t, behind.refresh(t.Context()))
	want, _ := l.current()
	for _, other := range []*eventLog{behind, open(t, client)} {
		got, _ := other.current()
		require.Equal(t, want, got)
	}
}

func TestADeposedLeaderWritesNothing(t *testing.T) {
	client := embedded(t)
	l, fence := open(t, client), lead(t, client)
	require.NoError(t, l.append(t.Context(), "leader", oneMore, fence))
	lead(t, client)
	before := everything(t, client, "/")
	s, _ := l.current()
	require.ErrorIs(t, l.append(t.Context(), "leader", oneMore, fence), errDeposed)
	require.ErrorIs(t, l.compact(t.Context(), s, fence), errDeposed)
	require.Equal(t, before, everything(t, client, "/"))
}

func TestANewerFormatIsRefusedUnharmed(t *testing.T) {
	client := embedded(t)
	require.NoError(t, open(t, client).append(t.Context(), "test", oneMore))
	_, err := client.Put(t.Context(), "/format", "3")
	require.NoError(t, err)
	before := everything(t, client, "/")
	_, _, err = openLog(t.Context(), client, "/")
	require.ErrorContains(t, err, "format version 3, and this tensorferry reads versions 1 to 2")
	require.Equal(t, before, everything(t, client, "/"))
}

func TestEventsOfAnySizeAreStoredTogether(t *testing.T) {
	client := embedded(t) // it has etcd's default limits
	l, fence := open(t, client), lead(t, client)
	var events []state.Event
	for _, size := range []int{1 << 20, 1 << 20, 3 << 20, 1} {
		instance := state.Instance{Name: fmt.Sprint(len(events)), Source: make([]byte, size)}
		events = append(events, state.InstanceCreated{Instance: instance})
	}
	decide := func(*state.State) ([]state.Event, error) { return events, nil }
	require.NoError(t, l.append(t.Context(), "test", decide))
	want, _ := l.current()
	got, _ := open(t, client).current()
	require.Len(t, got.Instances, len(events))
	require.Equal(t, want, got)

	require.NoError(t, l.compact(t.Context(), want, fence))
	require.Empty(t, everything(t, client, "/parts/"))
}

func TestOtherCommandsGoOnWhileAGraphIsPlaced(t *testing.T) {
	l := open(t, embedded(t))
	file := "{name: g, inputs: x, walks: {w: [{node: p, inputs: x}]}, placement: [{nodes: p, labels: gpu}]}"
	deploy, searches := commandOf("a", &state.Report{Deploy: []byte(file)}), 0
	require.NoError(t, l.append(t.Context(), "test", func(s *state.State) ([]state.Event, error) {
		events, err := deploy(s)
		search, needed := errors.AsType[state.Search](err)
		if !needed {
			return events, err
		}
		return nil, state.Search(func() {
			searches++
			require.True(t, l.writing.TryLock(), "the log is free")
			l.writing.Unlock()
			require.NoError(t, l.append(t.Context(), "test", oneMore))
			search()
		})
	}))
	s, _ := l.current()
	require.Equal(t, []int{1, 1, 1}, []int{searches, len(s.Tokens), len(s.Instances)})
}
