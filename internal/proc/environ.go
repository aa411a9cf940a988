package proc

import (
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// TokenVariable is how a worker gets its pool's token.
const TokenVariable = "TENSORFERRY_JOIN"

// Environ returns the environment for a child that uses a runtime directory. The
// child must not speak to systemd for this process, nor inherit a token.
func Environ(dir string) []string {
	return environ(dir, func(name string) bool { return name == TokenVariable })
}

// IsolatedEnviron is Environ without any of the host's settings. Those would change
// what a benchmark measures, or join its workers to the host's pool.
func IsolatedEnviron(dir string) []string {
	return environ(dir, func(name string) bool {
		return strings.HasPrefix(name, "TENSORFERRY_") && name != "TENSORFERRY_SPIN"
	})
}

func environ(dir string, omit func(name string) bool) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == notifyVariable || omit(name)
	})
	return append(env, "TENSORFERRY_DIR="+dir)
}

// notifyVariable names systemd's socket.
const notifyVariable = "NOTIFY_SOCKET"

// Notify tells systemd the state of a service of Type=notify, such as daemon.SdNotifyReady.
// It does nothing outside such a service. It waits a second at most, and logs a failure.
func Notify(log *slog.Logger, state string) {
	sent := make(chan error, 1)
	go func() {
		_, err := daemon.SdNotify(false, state)
		sent <- err
	}()
	err := os.ErrDeadlineExceeded
	select {
	case err = <-sent:
	case <-time.After(time.Second):
	}
	if err != nil {
		log.Warn("cannot notify systemd", "cause", fmt.Errorf("%s: %w", notifyVariable, err))
	}
}
