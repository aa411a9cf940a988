package units

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "30s": 30 * time.Second, " 500 MS ": 500 * time.Millisecond, "1m 30s": 90 * time.Second, "1.5h": 90 * time.Minute,
	} {
		got, err := ParseDuration(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "30", "-1s", "1 5s", "soon"} {
		_, err := ParseDuration(text)
		require.ErrorContains(t, err, "is not a duration such as 30s", text)
	}
}
