// Package wait has the two ways in which a goroutine that loops waits and is woken.
package wait

import (
	"context"
	"time"
)

// Sleep waits for d, or until ctx ends, and reports whether ctx has lasted.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Wake leaves a value in a channel that has room for one, unless one is there already.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
