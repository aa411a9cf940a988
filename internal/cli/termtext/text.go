// Package termtext lays text out in the cells of a terminal.
//
// Invariants:
//   - Text reaches the output only through Line.Render, which escapes it. The
//     only control characters in the result are those of a Style.
//   - A rendered line is no wider than it was asked to be, and no character is
//     cut in half.
package termtext

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/term"
)

// Style is a terminal's parameter for a colour or an intensity.
type Style string

// The styles.
const (
	Plain  Style = ""
	Bold   Style = "1"
	Dim    Style = "2"
	Red    Style = "31"
	Green  Style = "32"
	Yellow Style = "33"
	Cyan   Style = "36"
)

// Span is text in one style.
type Span struct {
	Text  string
	Style Style
}

// Textf formats a plain span.
func Textf(format string, args ...any) Span { return Span{Text: fmt.Sprintf(format, args...)} }

// Text returns a plain span.
func Text(text string) Span { return Span{Text: text} }

// Of returns text in this style.
func (s Style) Of(text string) Span { return Span{text, s} }

// Line is spans side by side.
type Line []Span

// Render returns the line as it is to be written, without an end of line.
func (l Line) Render(screen Screen) string {
	var b strings.Builder
	left := screen.Width
	for _, span := range l {
		text := Escape(span.Text)
		if screen.Width > 0 {
			text = cut(text, left)
			left -= Width(text)
		}
		if screen.Colour && span.Style != Plain && text != "" {
			text = "\x1b[" + string(span.Style) + "m" + text + "\x1b[m"
		}
		b.WriteString(text)
	}
	return strings.TrimRight(b.String(), " ")
}

// Join renders lines, each with its end of line.
func Join(lines []Line, screen Screen) string {
	var b strings.Builder
	for _, line := range lines {
		b.WriteString(line.Render(screen) + "\n")
	}
	return b.String()
}

// Escape spells out whatever a terminal would act on, line ends and tabs too.
func Escape(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// Width returns the cells that text takes once it is escaped.
func Width(text string) int { return ansi.StringWidth(Escape(text)) }

// cut shortens escaped text to a width, and marks the place unless only padding
// was lost.
func cut(text string, width int) string {
	if Width(strings.TrimRight(text, " ")) <= width {
		return ansi.Truncate(text, width, "")
	}
	return ansi.Truncate(text, width, "…")
}

// Hang returns a line that starts with prefix and goes on with text. What does
// not fit the width follows on further lines, indented as far as the prefix.
func Hang(prefix Line, text Span, width int) []Line {
	indent := 0
	for _, span := range prefix {
		indent += Width(span.Text)
	}
	var lines []Line
	for rest := Escape(text.Text); ; prefix = (Line{spaces(indent)}) {
		part := rest
		if width > 0 {
			part = ansi.Truncate(rest, max(width-indent, 2), "")
		}
		if part == "" {
			part = rest
		}
		if space := strings.LastIndexByte(part, ' '); part != rest && rest[len(part)] != ' ' && space > 0 {
			part = part[:space]
		}
		lines = append(lines, append(prefix[:len(prefix):len(prefix)], text.Style.Of(part)))
		rest = strings.TrimLeft(rest[len(part):], " ")
		if rest == "" {
			return lines
		}
	}
}

// Pad returns text with spaces after it, up to a width.
func Pad(text string, width int) string { return text + spaces(width-Width(text)).Text }

func spaces(count int) Span { return Text(strings.Repeat(" ", max(count, 0))) }

// Screen describes where lines go. A zero Width or Height is no limit.
type Screen struct {
	Width, Height int
	Colour        bool
}

// IsCapable reports whether a file is a terminal that understands escapes.
func IsCapable(file *os.File) bool {
	return term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// ScreenOf describes a file as it is now. One that is no terminal has no limits
// and no colour.
func ScreenOf(file *os.File) Screen {
	width, height, err := term.GetSize(int(file.Fd()))
	if err != nil {
		return Screen{}
	}
	return Screen{width, height, IsCapable(file) && os.Getenv("NO_COLOR") == ""}
}
