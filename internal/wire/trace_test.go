package wire

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseTraceparent(t *testing.T) {
	trace, span := strings.Repeat("5e", 16), strings.Repeat("7a", 8)
	rest := "-" + trace + "-" + span + "-01"
	for given, want := range map[string]string{"": "", "00" + rest: "00" + rest, "cc" + rest: "00" + rest, "01" + rest + "-later": "00" + rest} {
		got, err := ParseTraceparent(given)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for given, why := range map[string]string{
		"00":                         "it must be",
		"ff" + rest:                  "it must be",
		"00" + rest + "-later":       "it must be",
		"01" + rest + "0":            "it must be",
		"00" + rest + "\n":           "it must be",
		"00" + strings.ToUpper(rest): "it must be",
		strings.Repeat("-", 1<<20):   "it must be",
		"00-" + strings.Repeat("0", 32) + "-" + span + "-01":  "its trace id is zero",
		"00-" + trace + "-" + strings.Repeat("0", 16) + "-01": "its span id is zero",
	} {
		_, err := ParseTraceparent(given)
		require.ErrorIs(t, err, Invalid)
		require.ErrorContains(t, err, why)
		require.Less(t, len(err.Error()), 300)
		require.Empty(t, PeerTraceparent(given))
	}
}

func TestATraceparentThatChangesLeavesTheTableInItsSlot(t *testing.T) {
	var table Table
	for i := range 100 {
		table.AddName(strings.Repeat("x", i))
		table.AddSpec(1, []int64{8}, 0)
	}
	var codec Codec
	codec.BeBrief()
	size := func(traceparent string) int {
		return len(codec.Append(nil, &Send{Passes: []Pass{{Table: table, Traceparent: traceparent}}}))
	}
	require.Greater(t, size(strings.Repeat("a", traceparentSize)), table.size())
	require.Less(t, size(strings.Repeat("b", traceparentSize)), 100)
}
