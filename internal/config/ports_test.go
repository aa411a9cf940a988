package config

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWorkersTakeConsecutivePorts(t *testing.T) {
	for base, want := range map[string]string{"9400": ":9401", "[::1]:80": "[::1]:81", "0": "0", "": ""} {
		second, err := Config{HTTP: base}.ForWorker(1)
		require.NoError(t, err)
		require.Equal(t, want, second.HTTP)
	}
	_, err := Config{HTTP: "65535"}.ForWorker(1)
	require.ErrorContains(t, err, "no room")
}
