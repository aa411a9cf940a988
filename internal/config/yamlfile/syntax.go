package yamlfile

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	syntaxPattern = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)
	// The library's parser counts lines from zero, and its scanner from one.
	parserPattern = regexp.MustCompile(`^did not find expected (key|node content|'-' indicator|',' or|<document start>)`)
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
