package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/tensor"
)

// printable keeps text that other programs chose on one line, and escapes what a terminal would act on.
func printable(text string) string { return termtext.Escape(text) }

// escaped formats a value as its verb says, and makes that printable.
type escaped struct{ value any }

func (e escaped) Format(to fmt.State, verb rune) {
	_, _ = io.WriteString(to, printable(fmt.Sprintf(fmt.FormatString(to, verb), e.value)))
}

// printList prints a line, and items indented under it.
func printList(head string, items []string) {
	fmt.Println(printable(head))
	for _, item := range items {
		fmt.Println("  " + printable(item))
	}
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

// row prints a line. Only the format can end a cell or a line, and no argument can.
func (t table) row(format string, args ...any) {
	cells := make([]any, len(args))
	for i, arg := range args {
		cells[i] = escaped{arg}
	}
	_, _ = fmt.Fprintf(t, format+"\n", cells...) // Flush reports errors
}
