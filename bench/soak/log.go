package soak

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// logf adds a line to Options.Log.
func (s *soak) logf(format string, args ...any) {
	if s.Log != nil {
		s.logging.Lock()
		defer s.logging.Unlock()
		_, _ = fmt.Fprintf(s.Log, "%.3f %s\n", time.Since(s.began).Seconds(), fmt.Sprintf(format, args...))
	}
}

// processLog reads a process's standard error. It puts what the ledger must know into the journal.
type processLog struct {
	soak    *soak
	who     processID
	partial []byte
	latest  string // the last line of its log
	other   []byte // the start of what is not its log, such as a panic
}

const maxLastWords = 4096

func (l *processLog) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		l.partial = append(l.partial, piece...)
		if piece[len(piece)-1] == '\n' {
			l.read(l.partial)
			l.partial = l.partial[:0]
		}
	}
	return len(p), nil
}

func (l *processLog) read(text []byte) {
	l.soak.logf("%s: %s", l.who, bytes.TrimSpace(text))
	var line struct{ Msg, Peer, Cause string }
	if json.Unmarshal(text, &line) != nil {
		if len(l.other) < maxLastWords {
			l.other = append(l.other, text...)
		}
		return
	}
	l.latest = string(text)
	switch {
	case line.Msg == "unlinked":
		_ = record(l.soak.journal, entry{Event: unlinked, Who: l.who, To: line.Peer})
	case line.Msg == "a runner has failed" && !isFromFault(line.Cause):
		l.soak.abort(fatalViolation{fmt.Errorf("the supervised runner of %s ended by itself: %s", l.who, line.Cause)})
	}
}

// isFromFault reports whether a runner has ended by SIGKILL or SIGTERM, or is slow to end.
func isFromFault(cause string) bool {
	causes := []string{"exit status 137", "exit status 143", "it has stopped serving"}
	return slices.ContainsFunc(causes, func(start string) bool { return strings.HasPrefix(cause, start) })
}

// lastWords says why a process has ended, as far as it has told.
func (l *processLog) lastWords() string {
	return wire.Clip(strings.TrimSpace(l.latest+string(l.other)+string(l.partial)), maxLastWords)
}
