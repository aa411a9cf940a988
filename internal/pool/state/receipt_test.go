package state

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestReceiptsAreKeptForADayAndInBoundedNumber(t *testing.T) {
	s, start := new(State), time.Now()
	accept := func(key string, after time.Duration) {
		CommandAccepted{Receipt{ID: key, Key: key, Time: start.Add(after)}}.apply(s)
	}
	accept("", 0)
	require.Nil(t, s.Receipt(""), "a command without a key is never a repeat")
	accept("old", 0)
	accept("new", keepReceiptsFor)
	before := *s
	CommandAnswered{"old", []byte("1")}.apply(s)
	require.EqualValues(t, "1", s.Receipt("old").Answer)
	require.Nil(t, before.Receipt("old").Answer, "a state never changes")

	accept("newer", keepReceiptsFor+time.Second)
	require.Nil(t, s.Receipt("old"))
	for i := range maxReceipts - 1 {
		accept(fmt.Sprint(i), keepReceiptsFor+time.Second)
	}
	require.Nil(t, s.Receipt("new"))
	require.NotNil(t, s.Receipt("newer"))
}
