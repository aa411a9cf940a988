package bench

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPerftestsMegabytesArePowersOfTwo(t *testing.T) {
	const head = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
	rate, ok := parsePerftest("a warning\n" + head + "  64,32.180,2595.734,2595.734,1.00,385.25,385,385\n")
	require.True(t, ok)
	require.InEpsilon(t, (1<<20)/2595.734e-6, rate, 1e-4, "a message of 1 MiB took that long")
	for _, output := range []string{"", head, head + "UCX ERROR\n", head + "1,1,1,1,1,0.00,1,1\n"} {
		_, ok := parsePerftest(output)
		require.False(t, ok, output)
	}
}
