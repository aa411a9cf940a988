package wire

import (
	"fmt"
	"strings"
)

// DrainReport says how a drain ended.
type DrainReport struct {
	// Clean says that nothing was left. Otherwise the deadline came first.
	Clean   bool    `json:"clean"`
	Seconds float64 `json:"seconds"`

	// What was left: passes in this worker's channels, its clients' passes that
	// were on their way or in peers' channels, and who still held memory.
	Channels []ChannelStatus `json:"channels"`
	Outgoing int             `json:"outgoing"`
	Holders  []HolderStatus  `json:"holders"`

	// Keys are lost with the worker. A drain does not wait for them.
	Keys     []KeyStatus `json:"keys"`
	KeyCount int         `json:"key_count"` // even if they are too many to list
}

// DrainError says what a drain left.
type DrainError string

func (e DrainError) Error() string { return string(e) }

// Err says what a drain that was not clean left, and is nil otherwise.
func (r DrainReport) Err() error {
	if r.Clean {
		return nil
	}
	var left []string
	for _, c := range r.Channels[:min(len(r.Channels), 8)] {
		left = append(left, fmt.Sprintf("%d in channel %q", c.Depth+c.Unfinished, c.Name))
	}
	if more := len(r.Channels) - len(left); more > 0 {
		left = append(left, fmt.Sprintf("some in %d other channels", more))
	}
	if r.Outgoing > 0 {
		left = append(left, fmt.Sprintf("%d on their way or at peers", r.Outgoing))
	}
	if len(left) == 0 {
		return DrainError("the worker stopped before the drain had ended")
	}
	return DrainError(fmt.Sprintf("the drain ended after %.1fs with passes left: %s",
		r.Seconds, strings.Join(left, ", ")))
}

// StopReport says what a worker had when it was told to stop.
type StopReport struct {
	Clients int `json:"clients"`
	Passes  int `json:"passes"` // unfinished ones, once for each destination
	Keys    int `json:"keys"`
}

// ReloadReport says what a reload did.
type ReloadReport struct {
	// OK is false if the old configuration was kept, and Errors then says why.
	OK      bool     `json:"ok"`
	Version int      `json:"version"` // of the configuration in force, from 1
	Errors  []string `json:"errors"`
	Changed []string `json:"changed"` // fields that were applied
	Restart []string `json:"restart"` // fields that differ but need a restart, and were left alone
}
