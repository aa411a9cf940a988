package yamlfile

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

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
			return &Error{name, lineAt(text, at), fmt.Sprintf("the character %U is not allowed; save the file as UTF-8 text", r)}
		}
	}
	return nil
}

func lineAt(text string, at int) int { return 1 + strings.Count(text[:at], "\n") }
