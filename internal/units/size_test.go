package units

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"4096": 4096, "010": 10, "12B": 12, "64MiB": 64 << 20, " 64 mib ": 64 << 20, "64MB": 64 << 20,
		"512m": 512 << 20, "1.5G": 3 << 29, ".5k": 512, "0.1k": 102, "2Ti": 2 << 40, "0010": 10, "09k": 9 << 10, "00.5 K i B": 512, "9223372036854775807": 1<<63 - 1,
	} {
		got, err := ParseSize(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "MiB", "-1", "1.5", "1e3", "4 GiB x", "1,024", "9999999999T"} {
		_, err := ParseSize(text)
		require.ErrorContains(t, err, text)
	}
}

func TestAMillionDigitsAreNoSize(t *testing.T) {
	_, err := ParseSize("." + strings.Repeat("1", 1_000_001) + "k") // big.Rat gives up on these
	require.ErrorContains(t, err, "is not a size")
	require.Less(t, len(err.Error()), 200)
}
