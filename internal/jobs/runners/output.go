package runners

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// output puts what a runner prints into the worker's log, a line at a time and without secrets.
type output struct {
	log    *slog.Logger
	filter *redact.Filter

	mu      sync.Mutex
	partial []byte
	logged  int // the bytes at the start of partial that have been
	latest  string
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for piece := range bytes.Lines(p) {
		o.partial = append(o.partial, piece...)
		if piece[len(piece)-1] == '\n' {
			o.flush()
		} else if len(o.partial) >= wire.MaxReason {
			o.breakLine()
		}
	}
	return len(p), nil
}

func (o *output) flush() {
	o.logUpTo(len(o.partial))
	o.partial, o.logged = o.partial[:0], 0
}

// breakLine logs most of a long line. It keeps enough on each side of the break to recognise a secret there.
func (o *output) breakLine() {
	end := len(o.partial) - redact.Window
	for back := 1; back < utf8.UTFMax && !utf8.RuneStart(o.partial[end]); back++ {
		end--
	}
	o.logUpTo(end)
	o.partial, o.logged = append(o.partial[:0], o.partial[end-redact.Window:]...), redact.Window
}

func (o *output) logUpTo(end int) {
	if line := strings.TrimSpace(o.filter.HidePart(string(o.partial), o.logged, end)); line != "" {
		o.log.Info("output", "text", line)
		o.latest = line
	}
}

// last takes the last line of a process that has ended, worded to follow its exit status.
func (o *output) last() (words string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.flush()
	if o.latest != "" {
		words, o.latest = ", after it said: "+wire.Clip(o.latest, 512), ""
	}
	return words
}
