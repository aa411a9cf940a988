package proc

import (
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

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
