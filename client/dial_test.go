package client

import (
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// answering listens as worker "a", and gives each greeting the next answer.
// After that it reads nothing. It returns its runtime directory.
func answering(t *testing.T, answers ...wire.Frame) string {
	dir, err := os.MkdirTemp("", "tf")
	require.NoError(t, err)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, "a.sock")})
	require.NoError(t, err)
	ended := make(chan struct{})
	t.Cleanup(func() {
		_ = listener.Close()
		<-ended
		_ = os.RemoveAll(dir)
	})
	go func() {
		defer close(ended)
		for _, answer := range answers {
			raw, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			conn, err := sock.New(raw)
			if !assert.NoError(t, err) {
				return
			}
			defer conn.Close()
			hello, _, _ := conn.Read()
			assert.Equal(t, &wire.Hello{Version: wire.Version, Name: programName(), PID: os.Getpid(), Worker: "a", Rings: true, Brief: true}, hello)
			conn.Post(answer)
		}
		<-t.Context().Done()
	}()
	return dir
}

func TestDialWaitsForAnUnavailableWorkerButNotForAWrongOne(t *testing.T) {
	booting := &wire.Bye{Error: wire.Errorf(wire.Unavailable, "it is booting")}
	wrong := &wire.Bye{Error: wire.Errorf(wire.WrongWorker, "this is b")}
	dialer := Dialer{Dir: answering(t, booting, booting, wrong, booting, booting, &wire.Welcome{Version: wire.Version})}
	_, err := dialer.Dial(t.Context(), "a")
	require.ErrorIs(t, err, ErrUnavailable)

	dialer.Wait = time.Minute
	_, err = dialer.Dial(t.Context(), "a")
	require.ErrorContains(t, err, "this is b")
	c, err := dialer.Dial(t.Context(), "a")
	require.NoError(t, err)
	require.NoError(t, c.Close())
}
