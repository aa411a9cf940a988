package soak

import (
	"encoding/json"
	"io"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// event is what an entry of the journal tells.
type event string

const (
	// By a producer, of each destination of a pass, and of each request and job.
	sent     event = "sent"     // before it is
	accepted event = "accepted" // or with a Code, refused
	done     event = "done"     // or with a Code, failed

	// By a consumer. A verdict is written before it is given.
	received event = "received"
	finished event = "finished"
	failed   event = "failed"
	requeued event = "requeued"

	// By a producer, of a cache: a Count of entries, or a Code.
	stored  event = "stored"
	matched event = "matched"
	got     event = "got"

	loaded event = "loaded" // by a producer: it has read the weights with an ID, or has a Code
	ended  event = "ended"  // by a producer: a job's news has an outcome

	// By a runner of jobs.
	ran     event = "ran"     // it has begun an Attempt
	serving event = "serving" // a supervised one has its first job

	unlinked event = "unlinked" // a worker has logged the end of its link To another

	// By any reader.
	corrupted event = "corrupted"
	held      event = "held"      // it keeps a view
	rechecked event = "rechecked" // and has verified it again

	rested event = "rested" // a client has no work under way, and no view
	died   event = "died"   // once the process has been reaped
	marked event = "marked" // all that was written before this has been read
)

// What a producer sends to, beside the workers' channels.
const (
	toGraph = "graph"
	toJobs  = "jobs"
	toCache = "cache"
)

// entry is a line of the journal.
type entry struct {
	Event event
	Who   processID
	ID    string `json:",omitempty"`
	To    string `json:",omitempty"` // a worker, toGraph, toJobs or toCache
	Count int    `json:",omitempty"`
	Bytes int64  `json:",omitempty"`
	// Revocable says that the sender may take it back: by a ttl, a deadline or a cancel.
	Revocable bool `json:",omitempty"`
	// Certain says that a failure has the outcome `failed`, and not `unknown`.
	Certain     bool      `json:",omitempty"`
	Job         string    `json:",omitempty"` // the id that its owner has given it
	Weights     bool      `json:",omitempty"` // the job names some
	Attempt     int       `json:",omitempty"`
	Redelivered bool      `json:",omitempty"`
	Code        wire.Code `json:",omitempty"`
	Detail      string    `json:",omitempty"`
}

// with adds an error, if there is one.
func (e entry) with(event event, err error) entry {
	e.Event = event
	if err != nil {
		e.Code, e.Detail = wire.AsError(err).Code, err.Error()
	}
	return e
}

// maxDetail keeps a line, however it is escaped, within the 4,096 bytes that a pipe takes whole.
const maxDetail = 600

// record writes an entry to the pipe that all processes share. It is there when
// record returns, so a kill cannot take it, and it is ahead of all that it causes.
func record(journal io.Writer, e entry) error {
	e.Detail = wire.Clip(e.Detail, maxDetail)
	return json.NewEncoder(journal).Encode(e)
}
