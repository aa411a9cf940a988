package sender

import (
	"fmt"
	"strings"
)

// Result is what became of a pass at one destination.
type Result string

// The results.
const (
	OK      Result = "ok"
	Failed  Result = "failed"  // no consumer has finished the pass or ever will, so it is safe to send again
	Unknown Result = "unknown" // the answer did not come; the pass may have arrived
)

// Outcome is the result at one destination of one pass.
type Outcome struct {
	Pass   int    // the message's position in its batch
	To     string // the address of the channel or key
	Result Result
	Err    error // why, unless the result is OK
}

// SendError reports a send that was not ok at every destination. Fan-out is
// not atomic, so some may be. It matches each destination's error.
type SendError struct {
	Outcomes []Outcome // of all destinations, in the order given
}

func (e *SendError) Error() string {
	const shown = 4
	var lines []string
	said := map[string]bool{}
	for _, o := range e.Outcomes {
		if o.Err != nil && len(lines) < shown && !said[o.Err.Error()] {
			said[o.Err.Error()] = true
			verb := "failed"
			if o.Result == Unknown {
				verb = "has an unknown outcome"
			}
			lines = append(lines, fmt.Sprintf("send to %s %s: %v", o.To, verb, o.Err))
		}
	}
	text := strings.Join(lines, "; ")
	if len(e.Outcomes) > 1 {
		text += fmt.Sprintf(" (%d of %d destinations are not ok)", len(e.Unwrap()), len(e.Outcomes))
	}
	return text
}

// Unwrap returns the errors of the destinations that are not ok.
func (e *SendError) Unwrap() []error {
	var errs []error
	for _, o := range e.Outcomes {
		if o.Err != nil {
			errs = append(errs, o.Err)
		}
	}
	return errs
}
