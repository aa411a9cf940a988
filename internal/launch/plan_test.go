package launch

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWorkersTakeConsecutivePorts(t *testing.T) {
	for base, second := range map[string]string{"9400": ":9401", "[::1]:80": "[::1]:81", "0": ":0"} {
		workers := OnCPU(2, false)
		require.NoError(t, GivePorts(workers, "--http", base))
		require.Equal(t, []string{"--device=cpu", "--http=" + second}, workers[1].Args)
	}
	require.ErrorContains(t, GivePorts(OnCPU(2, false), "--http", "65535"), "no room")
}
