package main

import (
	"errors"
	"strings"
)

// suggestions is how cobra goes on after a command that it does not know.
const suggestions = "\n\nDid you mean this?\n"

// printableError gives each of the errors that were joined a line, and escapes all other line ends.
func printableError(err error) string {
	lines := errorLines(err)
	for i, line := range lines {
		lines[i] = printable(line)
	}
	return strings.Join(lines, "\n")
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

// printableUsage is printableError for cobra's own complaints, whose suggestions keep their lines.
func printableUsage(err error) string {
	text := err.Error()
	at := strings.LastIndex(text, suggestions)
	if at < 0 || !strings.HasPrefix(text, "unknown command") {
		return printableError(err)
	}
	return printable(text[:at]) + text[at:]
}
