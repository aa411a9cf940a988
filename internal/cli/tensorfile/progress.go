package tensorfile

import (
	"context"
	"io"
	"os"
	"slices"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// Progress shows a bar on a terminal, once the work has lasted long enough to
// want one.
type Progress struct {
	verb  string
	start time.Time
	bar   *progressbar.ProgressBar
}

const progressDelay = 300 * time.Millisecond

// NewProgress starts the clock of some work, which the verb describes.
func NewProgress(verb string) *Progress { return &Progress{verb: verb, start: time.Now()} }

// Set says how many of the bytes are done.
func (p *Progress) Set(done, total int64) {
	if p.bar == nil && total > 0 && time.Since(p.start) > progressDelay && term.IsTerminal(int(os.Stderr.Fd())) {
		p.bar = progressbar.NewOptions64(total,
			progressbar.OptionSetWriter(os.Stderr),
			progressbar.OptionSetDescription(p.verb),
			progressbar.OptionSetWidth(20),
			progressbar.OptionShowBytes(true),
			progressbar.OptionShowCount(),
			progressbar.OptionUseIECUnits(true),
			progressbar.OptionThrottle(50*time.Millisecond),
			progressbar.OptionClearOnFinish(),
			progressbar.OptionSetRenderBlankState(true),
		)
	}
	if p.bar != nil {
		_ = p.bar.Set64(min(done, total))
	}
}

// End clears the bar.
func (p *Progress) End() {
	if p.bar != nil {
		_ = p.bar.Finish()
	}
}

// watchedWriter reports progress, and stops when its context ends.
type watchedWriter struct {
	ctx            context.Context
	to             io.Writer
	bar            *Progress
	written, total int64
}

// writeStep is how much is written between reports; one tensor may be gigabytes.
const writeStep = 1 << 20

func (w *watchedWriter) Write(p []byte) (total int, _ error) {
	for step := range slices.Chunk(p, writeStep) {
		n, err := Interruptible(w.ctx, func() (int, error) { return w.to.Write(step) })
		total += n
		if err != nil {
			return total, err
		}
		w.written += int64(n)
		w.bar.Set(w.written, w.total)
	}
	return total, nil
}

// Interruptible makes a call that a pipe can block for ever. If ctx ends first,
// the call is left behind for the process's exit to end.
func Interruptible[T any](ctx context.Context, call func() (T, error)) (zero T, _ error) {
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	var result T
	ended := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		ended <- err
	}()
	select {
	case err := <-ended:
		return result, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}
