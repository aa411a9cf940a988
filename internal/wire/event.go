package wire

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

// Limits on an event's text. An application's event that passes one is refused.
const (
	MaxSubjects    = 8   // entries in Subjects
	MaxSubjectText = 256 // bytes of their keys and values together
	MaxSummary     = 512 // bytes
	MaxReasonCode  = 64  // bytes
)

// Keepalive is the longest that a stream of events stays silent.
const Keepalive = 15 * time.Second

// Event is one line of a worker's stream: something that happened, or a notice
// about the stream itself. docs/reference/events.md describes both.
type Event struct {
	// Seq numbers events as they are published, from 1, and may skip. The notices
	// that follow a gap all carry the number of the last event that they cover.
	Seq   uint64 `json:"seq"`
	Kind  string `json:"kind"`
	Class Class  `json:"class"`
	// Cursor resumes the stream after this line. It names the worker's life too.
	Cursor   string    `json:"cursor"`
	Time     time.Time `json:"time"`
	Severity Severity  `json:"severity"`

	// Operation is the worker's number for the work that the event belongs to,
	// such as a pass, and Parent is that of its root if it is a child.
	Operation uint64 `json:"operation,omitempty"`
	Parent    uint64 `json:"parent,omitempty"`

	Subjects map[string]string `json:"subjects,omitempty"`
	Summary  string            `json:"summary,omitempty"`
	Progress *EventProgress    `json:"progress,omitempty"`
	Outcome  EventOutcome      `json:"outcome,omitempty"` // of every terminal event, and no other
	Reason   string            `json:"reason,omitempty"`  // a short code, such as a Code

	Gap      *Gap          `json:"gap,omitempty"`      // of stream.gap
	Snapshot *Snapshot     `json:"snapshot,omitempty"` // of stream.snapshot
	Health   *EventsStatus `json:"health,omitempty"`   // of stream.health
}

// WriteEvents writes events as JSON, one a line.
func WriteEvents(w io.Writer, events []Event) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	for i := range events {
		if err := encoder.Encode(&events[i]); err != nil {
			return err
		}
	}
	return nil
}

// EventProgress is how far an operation has come. Done never falls.
type EventProgress struct {
	Done  uint64 `json:"done"`
	Total uint64 `json:"total,omitempty"` // zero if it is not known
}

// Gap says that the events after a subscriber's cursor are gone.
type Gap struct {
	After string `json:"after"` // the cursor
	// Missed counts the events since then, if they were of this life of the worker.
	Missed uint64 `json:"missed,omitempty"`
}

// Snapshot is the state that the events so far add up to.
type Snapshot struct {
	// Conditions holds the latest state event of each kind that is about the
	// worker as a whole, oldest first.
	Conditions []Event `json:"conditions"`
	// Operations holds the latest event of each operation that has not ended,
	// oldest first, and Omitted counts those that there was no room for.
	Operations []Event `json:"operations"`
	Omitted    int     `json:"omitted,omitempty"`
}

// Class is how events of a kind are delivered.
type Class string

// The classes.
const (
	ClassTerminal   Class = "terminal"   // ends its operation; load never drops it
	ClassState      Class = "state"      // the newest that is pending per operation and kind wins
	ClassProgress   Class = "progress"   // the newest per operation wins, every 100 ms
	ClassDiagnostic Class = "diagnostic" // queued in order; dropped when the queue is full
)

// Severity is how much an event matters to an operator.
type Severity string

// The severities.
const (
	SeverityDebug   Severity = "debug"
	SeverityInfo    Severity = "info"
	SeverityWarning Severity = "warning"
	SeverityError   Severity = "error"
)

// EventOutcome is how an operation ended. The kind of its terminal event fixes it.
type EventOutcome string

// The outcomes.
const (
	OutcomeCompleted EventOutcome = "completed"
	OutcomeRejected  EventOutcome = "rejected"
	OutcomeCancelled EventOutcome = "cancelled"
	OutcomeTimedOut  EventOutcome = "timed_out"
	OutcomeFailed    EventOutcome = "failed"
	OutcomeUnknown   EventOutcome = "unknown"
)

// SubmitResult is what became of an event, or of the opening or closing of an operation.
type SubmitResult string

// The results.
const (
	SubmitAccepted   SubmitResult = "accepted"
	SubmitCoalesced  SubmitResult = "coalesced"  // it replaced one that was not yet published
	SubmitDropped    SubmitResult = "dropped"    // progress without a slot, or a diagnostic without room
	SubmitUnreserved SubmitResult = "unreserved" // the operation is open, but no slot was free

	SubmitRejectedCapacity  SubmitResult = "rejected_capacity"  // too many states are pending, or operations open
	SubmitRejectedCancelled SubmitResult = "rejected_cancelled" // its operation has ended, or is not open
	SubmitRejectedShutdown  SubmitResult = "rejected_shutdown"  // the worker is stopping
	SubmitTerminalFailed    SubmitResult = "terminal_failed"    // a second terminal event, or one without a slot
)

// Submission is the Body of the Reply to a Begin, an Emit or a Conclude.
type Submission struct {
	Result    SubmitResult `json:"result"`
	Operation uint64       `json:"operation,omitempty"` // as in Event, if it is open
}

// EventsStatus counts a worker's events. Each map by class has all four classes.
type EventsStatus struct {
	Cursor string `json:"cursor"` // of the last event published

	// By class. Every event submitted is in the end published, coalesced or lost.
	Submitted map[Class]uint64 `json:"submitted"`
	Published map[Class]uint64 `json:"published"`
	Coalesced map[Class]uint64 `json:"coalesced"`
	Lost      map[Class]uint64 `json:"lost"` // dropped or rejected, on submission or by the reducer

	// Terminals counts the terminal events published, by kind, leaving out zeros.
	// PassesEnded is the sum over the request family: one for each pass sent here.
	Terminals   map[string]uint64 `json:"terminals"`
	PassesEnded uint64            `json:"passes_ended"`

	Synthesized     uint64 `json:"synthesized"`      // terminal events made for operations that gave none
	ReducerRejected uint64 `json:"reducer_rejected"` // duplicates, falling progress, events after a terminal
	Invalid         uint64 `json:"invalid"`          // applications' events refused for their kind or text
	Unreserved      uint64 `json:"unreserved"`       // operations that found no slot

	SlotsUsed      int    `json:"slots_used"` // passes take none
	ReplayEvents   int    `json:"replay_events"`
	Subscribers    int    `json:"subscribers"`
	SubscribersCut uint64 `json:"subscribers_cut"` // for falling behind
}

// Cursor is a place in the stream of one life of a worker.
type Cursor struct {
	Instance uint64 // the worker's generation
	Seq      uint64 // the last event seen
}

func (c Cursor) String() string { return fmt.Sprintf("%016x-%d", c.Instance, c.Seq) }

// ParseCursor reads what Cursor.String wrote.
func ParseCursor(s string) (Cursor, error) {
	before, after, _ := strings.Cut(s, "-")
	instance, badInstance := strconv.ParseUint(before, 16, 64)
	seq, badSeq := strconv.ParseUint(after, 10, 64)
	if badInstance != nil || badSeq != nil {
		return Cursor{}, Errorf(Invalid, "%.64q is not a cursor: take one from an event, such as %s",
			s, Cursor{0x5eed, 42})
	}
	return Cursor{instance, seq}, nil
}

// Check refuses an event that an application may not emit, and otherwise returns
// its kind. The worker does this, and a client may do it first.
func (f *Emit) Check() (EventKind, error) {
	kind, known := eventKindsByName[f.Kind]
	size := 0
	for _, s := range f.Subjects {
		size += len(s.Key) + len(s.Value)
	}
	switch {
	case !known:
		return 0, Errorf(Invalid, "%.64q is not a kind of event", f.Kind)
	case !kind.Info().Application:
		return 0, Errorf(Invalid, "only the worker emits %s", kind)
	case len(f.Subjects) > MaxSubjects || size > MaxSubjectText:
		return 0, Errorf(TooLarge, "an event has %d subjects of %d bytes, and the limits are %d and %d",
			len(f.Subjects), size, MaxSubjects, MaxSubjectText)
	case len(f.Summary) > MaxSummary:
		return 0, Errorf(TooLarge, "an event's summary has %d bytes, and the limit is %d", len(f.Summary), MaxSummary)
	case len(f.Reason) > MaxReasonCode:
		return 0, Errorf(TooLarge, "an event's reason has %d bytes, and the limit is %d", len(f.Reason), MaxReasonCode)
	case f.Total != 0 && f.Done > f.Total:
		return 0, Errorf(Invalid, "an event's progress is %d of %d", f.Done, f.Total)
	}
	switch f.Severity {
	case "", SeverityDebug, SeverityInfo, SeverityWarning, SeverityError:
		return kind, nil
	}
	return 0, Errorf(Invalid, "%.64q is not a severity: use debug, info, warning or error", f.Severity)
}
