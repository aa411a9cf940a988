package runners

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// output puts what a runner prints into the worker's log, a line at a time.
type output struct {
	log *slog.Logger

	mu      sync.Mutex
	partial []byte
	latest  string
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for piece := range bytes.Lines(p) {
		o.partial = append(o.partial, piece...)
		if piece[len(piece)-1] == '\n' || len(o.partial) >= wire.MaxReason {
			o.flush()
		}
	}
	return len(p), nil
}

func (o *output) flush() {
	if line := strings.TrimSpace(string(o.partial)); line != "" {
		o.log.Info("output", "text", line)
		o.latest = line
	}
	o.partial = o.partial[:0]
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
