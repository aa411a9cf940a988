package worker

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAClientEitherKeepsAnIdleWorkerOrIsRefused(t *testing.T) {
	dir := t.TempDir()
	w, err := Start(Config{Name: "a", Dir: dir, Device: "cpu", Arena: 1 << 20, Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()

	require.NoError(t, w.addClient())
	require.False(t, idleExit{w, 0}.try(), "a client is counted before it has a session")
	w.clients.lastBusy = time.Time{}
	w.removeClient()
	require.False(t, idleExit{w, time.Hour}.try(), "the idle time begins when the client leaves")

	require.True(t, idleExit{w, 0}.try())
	<-w.Done()
	require.NoError(t, w.Err())
	require.Equal(t, "stopped", w.Status().State)
	_, err = client.Dialer{Dir: dir}.Dial(t.Context(), "a")
	require.ErrorIs(t, err, client.ErrUnreachable)
}
