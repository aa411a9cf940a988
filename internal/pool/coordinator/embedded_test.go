package coordinator

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/server/v3/storage/datadir"

	"github.com/tensorferry/tensorferry/internal/pool/api"
)

// unpack returns a state folder that the first release wrote.
func unpack(t *testing.T, archive string) string {
	state := t.TempDir()
	output, err := exec.Command("tar", "-xzf", filepath.Join("testdata", archive), "-C", state).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return state
}

// It has a snapshot and a tail, with tokens, workers, a graph and jobs. Beside it lies what that release read from it.
func TestAStateOfTheFirstReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	state := unpack(t, "state-v1.tar.gz")
	client, closeEtcd, err := embedEtcd(t.Context(), filepath.Join(state, "etcd"), quiet)
	require.NoError(t, err)
	defer closeEtcd()
	l, key, err := openLog(t.Context(), client, Etcd{}.prefix())
	require.NoError(t, err)
	s, _ := l.current()
	require.Less(t, l.snapshotIndex.Load(), s.Index)
	require.NotZero(t, l.snapshotIndex.Load())

	want, err := os.ReadFile(filepath.Join(state, "expected.json"))
	require.NoError(t, err)
	// The upgrade has added one event, which also pushed the oldest id out of Recent.
	var before struct{ State struct{ Recent []string } }
	require.NoError(t, json.Unmarshal(want, &before))
	require.Equal(t, append(slices.Clone(before.State.Recent[1:]), "format-2"), s.Recent)
	require.Equal(t, 2, s.Format)
	s.Index, s.Recent, s.Format = s.Index-1, before.State.Recent, 0
	got, err := json.Marshal(map[string]any{"Key": key, "State": s})
	require.NoError(t, err)
	require.JSONEq(t, string(want), string(got))
}

// It was killed as its write-ahead log appeared.
func TestAFirstStartThatWasCutShortBeginsAgain(t *testing.T) {
	t.Parallel()
	c, err := Start(t.Context(), Config{Listen: "127.0.0.1:0", State: unpack(t, "killed-v1.tar.gz"), Log: quiet})
	require.NoError(t, err)
	defer c.Close()
	_, err = api.Local(c.config.State).CreateToken(t.Context(), api.TokenOptions{})
	require.NoError(t, err)
}

func TestEitherHalfOfAStateShowsThatItHasServed(t *testing.T) {
	t.Parallel()
	for _, lost := range []func(string) string{datadir.ToWALDir, datadir.ToBackendFileName} {
		dir := filepath.Join(unpack(t, "state-v1.tar.gz"), "etcd")
		require.NoError(t, os.RemoveAll(lost(dir)))
		require.False(t, neverServed(dir))
	}
}

func TestTheWarningComesEarlierIfEtcdIsNeverCompacted(t *testing.T) {
	require.Empty(t, usage{size: 100 << 20, quota: defaultQuota}.warning())
	require.Contains(t, usage{size: 250 << 20, quota: defaultQuota}.warning(), "never been compacted")
	require.Empty(t, usage{size: 250 << 20, quota: defaultQuota, compacted: true}.warning())
	require.Contains(t, usage{size: 1 << 30, quota: defaultQuota, compacted: true}.warning(), compactionSetting)
}
