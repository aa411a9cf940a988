package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/internal/termtext"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/tensor"
)

// printable escapes what a terminal would act on, since messages quote text
// that other programs chose.
func printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsControl(r) && r != '\n' && r != '\t' || unicode.Is(unicode.Bidi_Control, r) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

func printJSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func totalSize(tensors []tensor.Tensor) (total int64) {
	for _, t := range tensors {
		size, _ := tensor.ByteSize(t.DType, t.Shape)
		total += size
	}
	return total
}

func summary(tensors []tensor.Tensor) string {
	return fmt.Sprintf("%s (%s)", termtext.Count(len(tensors), "tensor", "tensors"), units.Size(totalSize(tensors)))
}

// progress shows a bar on a terminal, once the work has lasted long enough to
// want one.
type progress struct {
	verb  string
	total int64
	start time.Time
	bar   *progressbar.ProgressBar
}

const progressDelay = 300 * time.Millisecond

func newProgress(verb string, total int64) *progress {
	return &progress{verb: verb, total: total, start: time.Now()}
}

func (p *progress) set(done int64) {
	if p.bar == nil && p.total > 0 && time.Since(p.start) > progressDelay && term.IsTerminal(int(os.Stderr.Fd())) {
		p.bar = progressbar.NewOptions64(p.total,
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
		_ = p.bar.Set64(min(done, p.total))
	}
}

func (p *progress) end() {
	if p.bar != nil {
		_ = p.bar.Finish()
	}
}

// table prints aligned columns.
type table struct{ *tabwriter.Writer }

func newTable() table { return tableTo(os.Stdout) }

func tableTo(w io.Writer) table { return table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t table) row(format string, args ...any) {
	_, _ = fmt.Fprintln(t, printable(fmt.Sprintf(format, args...))) // Flush reports errors
}
