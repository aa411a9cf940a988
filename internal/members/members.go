// Package members describes the workers of a pool and the links between them.
// The pool records these, and the links between hosts read and report them.
package members

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/label"
)

// BeatEvery is the time between heartbeats, in both directions.
const BeatEvery = time.Second

// AgentProtocol names, for TLS, a coordinator's connection to a worker.
const AgentProtocol = "tensorferry-agent"

// The states of a worker.
const (
	Available = "available"
	Draining  = "draining"
	Left      = "left" // it said goodbye
	Lost      = "lost" // it did not
)

// Worker is a member of the pool.
type Worker struct {
	Name  string `json:"name"`
	State string `json:"state"`
	Key   []byte `json:"key,omitempty"`   // for TLS
	Curve string `json:"curve,omitempty"` // for ZeroMQ
	Token string `json:"token,omitempty"` // the id of the one that admitted it

	Address  string       `json:"address"`
	Labels   []string     `json:"labels"`
	Posts    []label.Post `json:"posts,omitempty"` // where nodes may be placed; the first is the worker itself
	Software string       `json:"software"`
	Protocol int          `json:"protocol,omitempty"` // its version; zero if the first release has recorded the worker
	Session  string       `json:"session,omitempty"`  // its connection to a coordinator
	Life     string       `json:"life,omitempty"`     // how the ids of its jobs begin
	Via      string       `json:"via,omitempty"`      // the life of that coordinator
}

// Connected reports whether the worker has a session with a coordinator.
func (w *Worker) Connected() bool { return w != nil && (w.State == Available || w.State == Draining) }

// Beat is a heartbeat, to a coordinator or to a peer.
type Beat struct {
	Version   int      `json:"version"`
	Software  string   `json:"software"`
	Labels    []string `json:"labels"`
	Draining  bool     `json:"draining"`
	FreeBytes int64    `json:"free_bytes"` // what its arena can still take
}

// Edge is a link between hosts, as measured by the worker that pulls over it.
type Edge struct {
	From     string `json:"from"`
	To       string `json:"to"`
	Protocol string `json:"protocol"` // of its bulk data: "tls" or "tcp"

	FromAddress string `json:"from_address"`
	ToAddress   string `json:"to_address"`

	BytesPerSecond float64 `json:"bytes_per_second"` // zero until a large pass has crossed
	LatencySeconds float64 `json:"latency_seconds"`  // a round trip
	JitterSeconds  float64 `json:"jitter_seconds"`
}
