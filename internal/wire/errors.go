package wire

import (
	"errors"
	"fmt"
)

// Code is the kind of a failure. Match it with errors.Is.
type Code string

// The kinds of failure. Their text travels on the wire and never changes.
const (
	Invalid     Code = "invalid"      // the request can never succeed as it is
	Full        Code = "full"         // no room now, in the arena or the channel
	TooLarge    Code = "too_large"    // larger than the arena or a limit
	NoMemory    Code = "no_memory"    // the arena could not grow or spill
	NotFound    Code = "not_found"    // no such key, or no such tensor under it
	Unreachable Code = "unreachable"  // no such worker is running
	Lost        Code = "lost"         // a worker went away
	Cancelled   Code = "cancelled"    // the sender withdrew the request
	Expired     Code = "expired"      // the pass outlived its ttl
	Purged      Code = "purged"       // the pass was purged with its channel
	Rejected    Code = "rejected"     // a consumer failed the pass, or three died with it
	Stale       Code = "stale"        // it belongs to an earlier life of the worker
	Closed      Code = "closed"       // the client or the worker was closed
	Device      Code = "device"       // the driver failed
	Busy        Code = "busy"         // two workers dialled each other at once; try again
	WrongWorker Code = "wrong_worker" // the socket was answered by another worker than the one meant
	Unavailable Code = "unavailable"  // the worker is booting, draining or faulted
	Internal    Code = "internal"     // anything else
)

func (c Code) Error() string { return string(c) }

// Error is a failure as it travels: its kind, and a message that names the
// cause. The zero value is no failure.
type Error struct {
	Code    Code
	Message string
}

// Errorf returns a failure of the given kind.
func Errorf(code Code, format string, args ...any) Error {
	return Error{code, fmt.Sprintf(format, args...)}
}

// AsError prepares err for the wire, keeping its kind if it has one.
func AsError(err error) Error {
	if err == nil {
		return Error{}
	}
	code := Internal
	errors.As(err, &code)
	return Error{code, err.Error()}
}

func (e Error) Error() string { return e.Message }

// Unwrap returns the failure's Code.
func (e Error) Unwrap() error { return e.Code }

// Err returns e, or nil if e is no failure.
func (e Error) Err() error {
	if e.Code == "" {
		return nil
	}
	return e
}
