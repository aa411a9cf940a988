// Package state is the state of a pool: the events of its log, how they apply,
// and what follows from them. It does no IO and reads no clock. It also has the
// token's format, and the messages between workers and coordinators.
//
// A State never changes. Applying an event gives a new one, which shares what is the same.
package state

import (
	"maps"
	"time"

	"github.com/tensorferry/tensorferry/internal/members"
)

// State is what the log adds up to, at Index.
type State struct {
	Index  uint64   `json:"index"`
	Recent []string `json:"recent"` // the ids of the last events, so that a resend is known
	// Format is the one to which an upgrade last raised the state, if any has.
	Format int `json:"format,omitempty"`

	Coordinators map[string]string    `json:"coordinators"` // addresses, by id
	Tokens       map[string]*Grant    `json:"tokens"`
	Workers      map[string]*Worker   `json:"workers"`
	Instances    map[string]*Instance `json:"instances"`
	Runners      map[string][]Runner  `json:"runners"` // by worker
	Edges        map[string]*Edge     `json:"edges"`   // by edgeKey
	Profiles     map[string]*Profile  `json:"profiles"`
	Tasks        map[string]*Task     `json:"tasks"`
	// Memories has the MemoryID that each worker had when it was last gone, since its promises outlast its profile.
	Memories map[string]string `json:"memories,omitempty"`

	Settings       Settings                     `json:"settings,omitzero"`
	WorkerSettings map[string]*ReportedSettings `json:"worker_settings,omitempty"`

	Receipts []*Receipt `json:"receipts,omitempty"` // of the commands that had idempotency keys, oldest first

	ownsTasks bool // only within Apply: no other state shares Tasks
}

// Grant is what is stored of a token.
type Grant struct {
	ID       string    `json:"id"`
	Hash     []byte    `json:"hash,omitempty"` // of its secret
	Role     string    `json:"role"`
	Expires  time.Time `json:"expires,omitzero"`
	Uses     int       `json:"uses"` // the workers that it may admit
	Reusable bool      `json:"reusable"`
	Used     int       `json:"used"`
	Revoked  bool      `json:"revoked"`
}

// The records that a pool shares with the links between its workers.
type (
	Worker = members.Worker
	Beat   = members.Beat
	Edge   = members.Edge
)

// The states of a worker.
const (
	Available = members.Available
	Draining  = members.Draining
	Left      = members.Left
	Lost      = members.Lost
)

// Runner is the status of one node of an instance on one worker, or if it has a Name, of a process there.
type Runner struct {
	Worker string `json:"worker"`
	Graph  string `json:"graph"`
	Node   string `json:"node"`
	Status string `json:"status"` // as in wire.RunnerStatus
	Reason string `json:"reason,omitempty"`

	Name       string `json:"name,omitempty"`
	Channel    string `json:"channel,omitempty"`
	DoneBytes  int64  `json:"done_bytes,omitempty"`
	TotalBytes int64  `json:"total_bytes,omitempty"`
}

func edgeKey(from, to string) string { return from + "/" + to }

// Profile describes a worker's host and device.
type Profile struct {
	Machine    string   `json:"machine"`
	Chip       string   `json:"chip"`
	Interfaces []string `json:"interfaces"`

	MemoryBytes     int64 `json:"memory_bytes"`
	MemoryUsedBytes int64 `json:"memory_used_bytes"`
	SwapBytes       int64 `json:"swap_bytes"`
	SwapUsedBytes   int64 `json:"swap_used_bytes"`

	Device      string `json:"device"`
	DeviceBytes int64  `json:"device_bytes"`
	ArenaBytes  int64  `json:"arena_bytes"`

	// Host is the same for the workers that read each other's arenas in place.
	Host string `json:"host,omitempty"`
	// OfferedBytes is what the nodes of graphs may need here. Workers with one MemoryID offer the same bytes.
	OfferedBytes int64  `json:"offered_bytes,omitempty"`
	MemoryID     string `json:"memory_id,omitempty"`
}

func with[V any](m map[string]V, key string, value V) map[string]V {
	next := make(map[string]V, len(m)+1)
	maps.Copy(next, m)
	next[key] = value
	return next
}

func without[V any](m map[string]V, drop func(key string, value V) bool) map[string]V {
	next := maps.Clone(m)
	maps.DeleteFunc(next, drop)
	return next
}

func except[V any](m map[string]V, key string) map[string]V {
	return without(m, func(other string, _ V) bool { return other == key })
}

// changed returns m with a changed copy of one value, if it has that.
func changed[V any](m map[string]*V, key string, change func(*V)) map[string]*V {
	if m[key] == nil {
		return m
	}
	value := *m[key]
	change(&value)
	return with(m, key, &value)
}
