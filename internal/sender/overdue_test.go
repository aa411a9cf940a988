package sender

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestASendThatWaitsSaysWhyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		var s *Sender
		answers := true
		s = NewSender("a", func(f wire.Frame) {
			question, ok := f.(*wire.Explain)
			if ok && answers {
				require.True(t, s.Handle(&wire.Reply{ID: question.ID, Body: []byte("client hoarder has held it")}))
			}
		})
		s.Log = slog.New(slog.NewTextHandler(&log, nil))
		begin := func(to string) uint64 {
			b, err := Describe([]Message{{To: []string{to}}})
			require.NoError(t, err)
			b.Frame.WantDone = true
			return s.Begin(t.Context(), b, true).id
		}
		linesAfter := func(d time.Duration) int {
			time.Sleep(d)
			synctest.Wait()
			return strings.Count(log.String(), "\n")
		}

		s.Handle(&wire.Progress{ID: begin("a/quick"), Step: wire.Accepted})
		require.Zero(t, linesAfter(OverdueAfter/2))
		for range 100 {
			begin("b/slow")
		}
		require.Zero(t, linesAfter(OverdueAfter-time.Millisecond))
		require.Equal(t, 1, linesAfter(checkEvery))
		require.Contains(t, log.String(), `to=b/slow worker=a waited=10s cause="client hoarder has held it"`)
		require.Equal(t, 1, linesAfter(time.Hour))

		answers = false
		begin("b/slow")
		require.Equal(t, 2, linesAfter(2*OverdueAfter))
		require.Contains(t, log.String(), "the worker does not answer")

		begin("b/slow")
		s.Fail(wire.Closed)
		require.Equal(t, 2, linesAfter(time.Hour))
	})
}
