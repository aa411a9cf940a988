package state

import (
	"encoding/json"
	"slices"
	"time"
)

const (
	maxReceipts     = 1 << 13
	keepReceiptsFor = 24 * time.Hour
)

// Receipt says that the pool has accepted a command of its API. If the command has an
// idempotency key, the state keeps the receipt, so that any coordinator knows a repeat.
type Receipt struct {
	ID      string    `json:"id"`
	Command string    `json:"command"` // its method and path
	Time    time.Time `json:"time"`
	Index   uint64    `json:"index"` // of its last other event

	// These are keyed hashes of the idempotency key, and of the request that came with it.
	Key     string `json:"key,omitempty"`
	Request string `json:"request,omitempty"`

	// These are set if a worker carries the command out. Only that life of that worker ever gets it.
	Worker string          `json:"worker,omitempty"`
	Life   string          `json:"life,omitempty"`
	Answer json.RawMessage `json:"answer,omitempty"`
}

// Receipt returns the one that has a key, or nil.
func (s *State) Receipt(key string) *Receipt {
	if i := slices.IndexFunc(s.Receipts, func(r *Receipt) bool { return r.Key == key }); i >= 0 {
		return s.Receipts[i]
	}
	return nil
}

// CommandAccepted follows the events of a command, if it has an idempotency key or is for a worker.
type CommandAccepted struct{ Receipt Receipt }

func (e CommandAccepted) apply(s *State) {
	if e.Receipt.Key == "" {
		return
	}
	kept := s.Receipts[max(len(s.Receipts)+1-maxReceipts, 0):]
	for len(kept) > 0 && e.Receipt.Time.Sub(kept[0].Time) > keepReceiptsFor {
		kept = kept[1:]
	}
	s.Receipts = append(slices.Clip(kept), &e.Receipt)
}

// CommandAnswered gives a worker's answer to the command whose receipt has an ID.
type CommandAnswered struct {
	ID     string
	Answer json.RawMessage `json:",omitempty"` // absent if it is too large, since a null would pass for the answer
}

func (e CommandAnswered) apply(s *State) {
	if i := slices.IndexFunc(s.Receipts, func(r *Receipt) bool { return r.ID == e.ID }); i >= 0 {
		answered := *s.Receipts[i]
		answered.Answer = e.Answer
		s.Receipts = slices.Clone(s.Receipts)
		s.Receipts[i] = &answered
	}
}
