package state

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// Protocol names, for TLS, the connection from a worker to a coordinator.
	Protocol = "tensorferry-pool"
	// BeatEvery is the time between heartbeats, in both directions.
	BeatEvery = members.BeatEvery
	// DefaultSilence is how long a side may say nothing before it counts as lost.
	DefaultSilence = 10 * time.Second
)

// Hello opens a worker's session. Its TLS key says who it is, unless it brings a secret.
type Hello struct {
	Version int
	Name    string
	Secret  []byte `json:",omitempty"`
	Curve   string
	Address string
	Life    string `json:",omitempty"` // as in Worker
	Beat    Beat
	Profile Profile

	MinVersion int `json:",omitempty"` // the oldest protocol that it accepts
}

// Build returns what the worker has said of its build.
func (h *Hello) Build() wire.Build {
	return wire.Build{Software: h.Beat.Software, Version: h.Version, MinVersion: h.MinVersion}
}

// Report is a worker's message. It has what has changed, beside the heartbeat.
type Report struct {
	Beat    *Beat        `json:",omitempty"`
	Profile *Profile     `json:",omitempty"`
	Runners *[]Runner    `json:",omitempty"`
	Edges   *[]Edge      `json:",omitempty"` // all that lead to it
	Posts   []label.Post `json:",omitempty"` // with Beat, whose labels they explain
	Serving *[]uint64    `json:",omitempty"` // the instances that take its requests, and have been ready
	Leaving bool         `json:",omitempty"`

	Settings *AppliedSettings `json:",omitempty"`

	// A call is answered by a Notice with the same number.
	Call     uint64           `json:",omitempty"`
	Deploy   []byte           `json:",omitempty"`
	Replace  bool             `json:",omitempty"` // with Deploy
	Undeploy string           `json:",omitempty"`
	Tasks    []wire.JobStatus `json:",omitempty"`
}

// Notice is a coordinator's message. An empty one is its heartbeat.
type Notice struct {
	// The first has the coordinator's release, even if it is a refusal.
	Software   string `json:",omitempty"`
	Version    int    `json:",omitempty"`
	MinVersion int    `json:",omitempty"`

	Refusal *wire.Error `json:",omitempty"` // the last
	// Index is that of the state that the rest brings the worker to.
	Index uint64 `json:",omitempty"`

	// These have what has changed, with null for what is gone. The first notice has all.
	Workers      map[string]*Worker   `json:",omitempty"`
	Instances    map[string]*Instance `json:",omitempty"`
	Coordinators []string             `json:",omitempty"`
	Settings     *Settings            `json:",omitempty"`

	Call  uint64      `json:",omitempty"`
	Error *wire.Error `json:",omitempty"`
}

// Build returns what the coordinator has said of its build.
func (n *Notice) Build() wire.Build {
	return wire.Build{Software: n.Software, Version: n.Version, MinVersion: n.MinVersion}
}

// SetBuild adds the coordinator's build to a notice.
func (n *Notice) SetBuild(r wire.Build) {
	n.Software, n.Version, n.MinVersion = r.Software, r.Version, r.MinVersion
}
