package coordinator

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

func TestAnOlderFormatIsRaisedOnlyOnceItsCoordinatorsHaveGone(t *testing.T) {
	client := embedded(t)
	l := open(t, client)
	require.NoError(t, l.append(t.Context(), "test", oneMore))
	for key, value := range map[string]string{"/format": "1", "/leader/7": "an older coordinator"} {
		_, err := client.Put(t.Context(), key, value)
		require.NoError(t, err)
	}
	before := everything(t, client, "/")
	raised, err := l.tryRaiseFormat(t.Context(), 1)
	require.NoError(t, err)
	require.False(t, raised)
	require.Equal(t, before, everything(t, client, "/"))

	_, err = client.Delete(t.Context(), "/leader/7")
	require.NoError(t, err)
	s, _ := open(t, client).current()
	require.Len(t, s.Tokens, 1)
	require.Equal(t, "2", everything(t, client, "/")["/format"])
	require.NoError(t, l.raiseFormat(t.Context(), 1), "another was first")
	require.Len(t, everything(t, client, "/log/"), 2)
}

func TestARunningCoordinatorStopsAtANewerFormat(t *testing.T) {
	client := embedded(t)
	l := open(t, client)
	const record = `{"index": 1, "id": "format-99", "kind": "FormatRaised", "data": {"Version": 99}}`
	for key, value := range map[string]string{l.at("log", 1): record, "/head": "1"} {
		_, err := client.Put(t.Context(), key, value)
		require.NoError(t, err)
	}
	require.ErrorContains(t, l.append(t.Context(), "test", oneMore), "format version 99")

	_, err := decodeSnapshot([]byte(`{"snapshot_format": 99, "state": {"index": 5}}`), 5)
	require.ErrorContains(t, err, "format version 99")
}

// The first release decodes a snapshot as a bare state, and refuses one whose index is not the one that it expects.
func TestTheFirstReleaseFindsNoIndexInASnapshot(t *testing.T) {
	whole, err := encodeSnapshot(&state.State{Index: 5})
	require.NoError(t, err)
	var bare state.State
	require.NoError(t, json.Unmarshal(whole, &bare))
	require.Zero(t, bare.Index)
}
