package main

import (
	"encoding/json"

	"github.com/tensorferry/tensorferry/internal/config"
)

// supervision is what `up` tells a worker, through a hidden flag.
type supervision struct {
	// Index is added to the ports in the worker's settings.
	Index int
	// Fallback is used if the file is broken at a restart, as after a refused reload.
	Fallback config.Config
}

const supervisedFlag = "supervised"

func (s supervision) flag() string {
	text, _ := json.Marshal(s)
	return "--" + supervisedFlag + "=" + string(text)
}

// supervisionFlag stays nil unless the flag is given.
type supervisionFlag struct{ *supervision }

func (f *supervisionFlag) Type() string          { return "JSON" }
func (f *supervisionFlag) String() string        { return "" }
func (f *supervisionFlag) Set(text string) error { return json.Unmarshal([]byte(text), &f.supervision) }
