package wire

import (
	"regexp"
	"strings"
)

// traceparentForm is that of W3C Trace Context: a version, a trace's id, a span's id and flags.
var traceparentForm = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

const traceparentSize = 55

// ParseTraceparent checks a W3C traceparent, and returns it in version 00. The empty string stands for none.
func ParseTraceparent(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	known := text
	if len(text) > traceparentSize && text[traceparentSize] == '-' && text[:2] != "00" {
		known = text[:traceparentSize] // a later version may add fields
	}
	var why string
	switch {
	case len(known) != traceparentSize || !traceparentForm.MatchString(known) || known[:2] == "ff":
		why = "it must be 00, a trace id of 32 digits, a span id of 16 and flags of 2, " +
			"in lowercase hexadecimal and joined by hyphens"
	case strings.Trim(known[3:35], "0") == "":
		why = "its trace id is zero"
	case strings.Trim(known[36:52], "0") == "":
		why = "its span id is zero"
	case known[:2] == "00":
		return known, nil
	default:
		return "00" + known[2:], nil
	}
	return "", Errorf(Invalid, "the traceparent %.80q is malformed: %s", text, why)
}

// PeerTraceparent is ParseTraceparent for what a peer has sent. A malformed one counts
// as none, since a fault in a trace is no reason to lose the work.
func PeerTraceparent(text string) string {
	traceparent, _ := ParseTraceparent(text)
	return traceparent
}

// Traced is an enclosed frame that begins a piece of work, which lasts until its pass is done.
type Traced interface {
	// SpanName names the span of that work.
	SpanName() string
}

func (f *Submit) SpanName() string { return "request " + Clip(f.Graph, MaxName) }

func (f *Job) SpanName() string { return "job " + Clip(f.Demand.Channel+f.Demand.Graph, MaxName) }
