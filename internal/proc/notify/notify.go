// Package notify tells systemd how a service of Type=notify is doing.
package notify

import (
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Variable names the socket. A parent that speaks for its children leaves it out
// of their environment.
const Variable = "NOTIFY_SOCKET"

// The states. Ready also ends a reload.
const (
	Ready    = "READY=1"
	Stopping = "STOPPING=1"
)

// Reloading returns the state that begins a reload, with the time that
// Type=notify-reload asks for.
func Reloading() string {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return fmt.Sprintf("RELOADING=1\nMONOTONIC_USEC=%d", now.Nano()/1000)
}

// Send sends a state, and waits a second at most. Without $NOTIFY_SOCKET it does
// nothing.
func Send(state string) error {
	path := os.Getenv(Variable)
	if path == "" {
		return nil
	}
	conn, err := net.Dial("unixgram", path)
	if err == nil {
		defer func() { _ = conn.Close() }()
		_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
		_, err = conn.Write([]byte(state))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", Variable, err)
	}
	return nil
}
