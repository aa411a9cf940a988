package yamlfile

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	syntaxPattern = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)
	// The library's parser counts lines from zero, and its scanner from one.
	parserPattern = regexp.MustCompile(
		`^did not find expected (key|node content|'-' indicator|',' or|<document start>)`)
	// Text from a web page has these in its indentation, or after a key or a dash.
	strayPattern = regexp.MustCompile(`(?m)^[ -]*(?:[\pL\d_.-]+:)?\x{A0}`)
)

// syntaxError words an error of the library, with its likely cause.
func syntaxError(name, text string, err error) error {
	match := syntaxPattern.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(match[1])
	message := match[2]
	if parserPattern.MatchString(message) {
		line++
	}
	switch at := strayPattern.FindStringIndex(text); {
	case at != nil:
		return &Error{name, lineAt(text, at[0]), "a no-break space (U+00A0) stands where YAML needs a plain space"}
	case parserPattern.MatchString(message):
		message += " in what starts here; check its indentation, quotes and brackets"
	case strings.HasPrefix(message, "mapping values are not allowed"):
		message += `; check the indentation, put a space after each key's colon, and quote a value that has ": "`
	case strings.Contains(message, "cannot start any token"):
		message += "; indent with spaces, not tabs, and quote a value that starts with @, % or `"
	case strings.HasPrefix(message, "unknown anchor"):
		return &Error{name, 0, message + "; quote a value that starts with *"}
	}
	return &Error{name, max(line, 1), message} // it leaves out the number of the first line
}

// blankLine has a tab, which YAML allows there and the library does not.
var blankLine = regexp.MustCompile(`(?m)^ *\t[ \t]*(\r?)$`)

// Text decodes UTF-8, or UTF-16 with a byte order mark, and drops the mark.
func Text(data []byte) string {
	text, _, _ := transform.Bytes(encoding.BOMOverride(transform.Nop), data) // it replaces what it cannot decode
	return string(text)
}

// checkCharacters refuses what is not text. The library would too, but without a line.
func checkCharacters(name, text string) error {
	for at, r := range text {
		if r == unicode.ReplacementChar {
			return &Error{name, lineAt(text, at), "a character cannot be decoded; save the file as UTF-8 text"}
		} else if unicode.IsControl(r) && !strings.ContainsRune("\t\r\n\u0085", r) || r == 0xFFFE || r == 0xFFFF {
			return &Error{name, lineAt(text, at),
				fmt.Sprintf("the character %U is not allowed; save the file as UTF-8 text", r)}
		}
	}
	return nil
}

func lineAt(text string, at int) int { return 1 + strings.Count(text[:at], "\n") }
