// Package record lets a test compare an interface that users rely on with the file
// that records it, and tells a break from an addition. `make api` rewrites the files.
package record

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"
)

// File is a record, which has a line for each thing that is promised.
type File struct {
	Path string
	// Name returns what a line is about. By default that is what precedes its first ": ".
	Name func(line string) string
	// Extends, if set, reports whether a changed line keeps all that it promised before.
	Extends func(before, now string) bool
}

// Check fails the test unless the file has these lines. With UPDATE_RECORDS set,
// it writes them and logs what has changed.
func (f File) Check(t testing.TB, lines []string) {
	t.Helper()
	update := os.Getenv("UPDATE_RECORDS") != ""
	content, err := os.ReadFile(f.Path)
	if err != nil && (!update || !errors.Is(err, fs.ErrNotExist)) {
		t.Fatal(err)
	}
	report := f.compare(strings.FieldsFunc(string(content), func(r rune) bool { return r == '\n' || r == '\r' }), lines)
	if update {
		if err := os.WriteFile(f.Path, []byte(strings.Join(lines, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		if report != "" {
			t.Logf("rewrote %s\n%s", f.Path, report)
		}
	} else if report != "" {
		t.Errorf("%s is out of date\n%sIf that is meant, run `make api` and commit the result.", f.Path, report)
	}
}

func (f File) name(line string) string {
	if f.Name != nil {
		return f.Name(line)
	}
	name, _, _ := strings.Cut(line, ": ")
	return name
}

// compare returns "" if nothing differs but the order.
func (f File) compare(recorded, current []string) (report string) {
	var breaks, additions string
	unmatched := make(map[string]string)
	for _, line := range current {
		if other, taken := unmatched[f.name(line)]; taken {
			return fmt.Sprintf("Two lines have one name:\n  %s\n  %s\n", other, line)
		}
		unmatched[f.name(line)] = line
	}
	for _, before := range recorded {
		now, kept := unmatched[f.name(before)]
		delete(unmatched, f.name(before))
		switch {
		case !kept:
			breaks += fmt.Sprintf("  removed  %s\n", before)
		case now == before:
		case f.Extends != nil && f.Extends(before, now):
			additions += fmt.Sprintf("  extended %s\n        to %s\n", before, now)
		default:
			breaks += fmt.Sprintf("  changed  %s\n       to  %s\n", before, now)
		}
	}
	for _, line := range current {
		if _, added := unmatched[f.name(line)]; added {
			additions += fmt.Sprintf("  added    %s\n", line)
		}
	}
	if breaks != "" {
		report = "BREAKS, for those who rely on the record:\n" + breaks
	}
	if additions != "" {
		report += "Additions, which break nobody:\n" + additions
	}
	return report
}
