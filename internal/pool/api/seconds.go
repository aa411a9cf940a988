package api

import (
	"strconv"
	"time"
)

// Seconds is a duration in a request.
type Seconds float64

// maxSeconds is a century, which a time.Duration can hold.
const maxSeconds = 100 * 365 * 24 * 3600

// Duration is zero only if s is not positive.
func (s Seconds) Duration() time.Duration {
	if s > 0 {
		return max(time.Duration(min(float64(s), maxSeconds)*float64(time.Second)), 1)
	}
	return 0
}

// formatSeconds gives nothing for zero, which leaves the parameter out.
func formatSeconds(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return strconv.FormatFloat(d.Seconds(), 'f', -1, 64)
}
