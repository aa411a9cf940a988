package events

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Detail is what an event says beyond its kind. It must not change once submitted.
type Detail struct {
	Severity wire.Severity // empty for the kind's own
	Subjects []wire.Subject
	Summary  string
	Reason   string
	Progress wire.EventProgress
}

// Say returns a Detail with a summary, and subjects given as key, value, key, value.
func Say(summary string, subjects ...string) *Detail {
	d := &Detail{Summary: clip(summary, wire.MaxSummary)}
	for i := 0; i < len(subjects); i += 2 {
		d.Subjects = append(d.Subjects, wire.Subject{Key: subjects[i], Value: clip(subjects[i+1], maxSubject)})
	}
	return d
}

// Because is Say for a failure, whose code becomes the reason.
func Because(err error, subjects ...string) *Detail {
	failure := wire.AsError(err)
	d := Say(failure.Message, subjects...)
	d.Reason = string(failure.Code)
	return d
}

// maxSubject keeps the two names of a pass, and its figures, within wire.MaxSubjectText.
const maxSubject = 90

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit-len("…")], "") + "…"
}

func (d *Detail) equal(other *Detail) bool {
	if d == nil || other == nil {
		return d == other
	}
	return d.Severity == other.Severity && d.Summary == other.Summary && d.Reason == other.Reason &&
		d.Progress == other.Progress && slices.Equal(d.Subjects, other.Subjects)
}

// Pass names a pass in its events. It is put into words only for a subscriber,
// so that staging pays for no formatting.
type Pass struct {
	Client       string
	To           wire.Address // the first destination
	Bytes        int64
	Tensors      int32
	Destinations int32
}

// occurrence is the part of an event that differs within an operation.
type occurrence struct {
	kind   wire.EventKind
	time   int64 // Unix nanoseconds
	detail *Detail
}

// record is a published event. It refers to nothing of its operation, which may be large.
type record struct {
	occurrence
	seq, operation, parent uint64
	pass                   Pass
}

func (r *record) render(instance uint64) wire.Event {
	kind := r.kind.Info()
	e := wire.Event{
		Seq: r.seq, Kind: kind.Name, Class: kind.Class, Cursor: wire.Cursor{Instance: instance, Seq: r.seq}.String(),
		Time: time.Unix(0, r.time).UTC(), Severity: kind.Severity, Outcome: kind.Outcome,
		Operation: r.operation, Parent: r.parent, Subjects: make(map[string]string),
	}
	if p := r.pass; p.Client != "" {
		e.Subjects["client"] = clip(p.Client, maxSubject)
		if p.Destinations > 0 {
			e.Subjects["to"] = clip(p.To.String(), maxSubject)
			e.Subjects["tensors"], e.Subjects["bytes"] = strconv.Itoa(int(p.Tensors)), strconv.FormatInt(p.Bytes, 10)
		}
		if p.Destinations > 1 {
			e.Subjects["destinations"] = strconv.Itoa(int(p.Destinations))
		}
	}
	if d := r.detail; d != nil {
		e.Severity, e.Summary, e.Reason = cmp.Or(d.Severity, e.Severity), d.Summary, d.Reason
		for _, s := range d.Subjects {
			e.Subjects[s.Key] = s.Value
		}
		if kind.Class == wire.ClassProgress || d.Progress != (wire.EventProgress{}) {
			e.Progress = new(d.Progress)
		}
	}
	return e
}
