package ondemand

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAFullLogKeepsItsLatestLinesWhole(t *testing.T) {
	file, err := os.OpenFile(filepath.Join(t.TempDir(), "log"), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	var all strings.Builder
	for i := range 3 * maxLog / 1000 {
		line := fmt.Sprintf("line %1000d\n", i)
		all.WriteString(line)
		_, err := Log{file}.Write([]byte(line))
		require.NoError(t, err)
		info, err := file.Stat()
		require.NoError(t, err)
		require.LessOrEqual(t, info.Size(), int64(maxLog))
	}
	kept, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	require.Greater(t, len(kept), maxLog/8)
	require.True(t, strings.HasSuffix(all.String(), "\n"+string(kept)))
}
