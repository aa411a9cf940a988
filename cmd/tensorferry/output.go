package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
)

// printable keeps text that other programs chose on one line, and escapes what a terminal would act on.
func printable(text string) string { return termtext.Escape(text) }

// escaped formats a value as its verb says, and makes that printable.
type escaped struct{ value any }

func (e escaped) Format(to fmt.State, verb rune) {
	_, _ = io.WriteString(to, printable(fmt.Sprintf(fmt.FormatString(to, verb), e.value)))
}

func printLine(text string) error {
	_, err := fmt.Println(printable(text))
	return err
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

// show prints a value as JSON, or else with printText.
func show[T any](asJSON bool, value T, printText func(T) error) error {
	if asJSON {
		return printJSON(value)
	}
	return printText(value)
}

// table prints aligned columns.
type table struct{ *tabwriter.Writer }

func newTable() table { return table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)} }

// head prints the titles of some rows, unless there are none.
func (t table) head(rows int, titles string) {
	if rows > 0 {
		_, _ = fmt.Fprintln(t, titles)
	}
}

// field prints a named value, unless it is empty.
func (t table) field(name, value string) {
	if value != "" {
		t.row("%s\t%s", name, value)
	}
}

// row prints a line. Only the format can end a cell or a line, and no argument can.
func (t table) row(format string, args ...any) {
	cells := make([]any, len(args))
	for i, arg := range args {
		cells[i] = escaped{arg}
	}
	_, _ = fmt.Fprintf(t, format+"\n", cells...) // Flush reports errors
}

// reword changes the text of each of the errors that were joined, which keep a line each.
func reword(err error, change func(line string) string) error {
	lines := errorLines(err)
	for i, line := range lines {
		lines[i] = change(line)
	}
	return errorOfLines(lines)
}

func errorLines(err error) []string {
	text := err.Error()
	causes := []error{errors.Unwrap(err)}
	joined, ok := err.(interface{ Unwrap() []error })
	if ok {
		causes = joined.Unwrap()
	}
	var lines []string
	for _, cause := range causes {
		if cause != nil {
			lines = append(lines, errorLines(cause)...)
		}
	}
	before, after, found := strings.Cut(text, strings.Join(lines, "\n"))
	if len(lines) == 0 || !found {
		return []string{text}
	}
	lines[0] = before + lines[0]
	lines[len(lines)-1] += after
	return lines
}

// errorOfLines is an error that takes a line for each text.
func errorOfLines(texts []string) error {
	var all []error
	for _, text := range texts {
		all = append(all, errors.New(text))
	}
	return errors.Join(all...)
}
