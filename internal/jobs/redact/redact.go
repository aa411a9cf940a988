// Package redact takes secrets out of text.
//
// A secret seldom reaches a log whole: a line is cut, a key has many lines, or quoting changes some characters.
// So a Filter hides every run of Window bytes that is part of a secret, and a shorter secret wherever it is whole.
package redact

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// Window is the length of the shortest part of a secret that is recognised.
	Window = 8
	// Mask stands for each stretch of text that is hidden.
	Mask = "***"

	// shortestLine keeps a secret's lines of punctuation from being hidden everywhere.
	shortestLine = 4
	// generationSize is how many parts fill a generation. A filter remembers two generations.
	generationSize = 1 << 18
)

// Filter hides the secrets that it has been given. Its zero value has none. Any goroutine may use it.
type Filter struct {
	mu                sync.Mutex
	current, previous generation
	lengths           [Window + 1]bool // that the parts have
}

type generation struct{ values, parts map[string]struct{} }

// Add adds secrets. If it reports true, the filter was full, and will forget those that
// are not added again before it is next full.
func (f *Filter) Add(secrets []wire.Secret) (wasFull bool) {
	if len(secrets) == 0 {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	wasFull = len(f.current.parts) >= generationSize || len(f.current.values) >= generationSize/Window
	if wasFull || f.current.parts == nil {
		f.previous = f.current
		f.current = generation{make(map[string]struct{}), make(map[string]struct{})}
	}
	for _, s := range secrets {
		if _, known := f.current.values[s.Value]; known {
			continue
		}
		f.current.values[s.Value] = struct{}{}
		for _, text := range spellings(s.Value) {
			f.addParts(text)
		}
	}
	return wasFull
}

func (f *Filter) addParts(text string) {
	length := min(len(text), Window)
	for i := 0; i+length <= len(text); i++ {
		if part := text[i : i+length]; strings.TrimSpace(part) != "" {
			f.current.parts[part] = struct{}{}
			f.lengths[length] = true
		}
	}
}

// spellings returns the forms in which programs commonly print a value.
func spellings(value string) []string {
	value = strings.TrimSpace(value)
	asJSON, _ := json.Marshal(value)
	quoted := strconv.Quote(value)
	quoted = quoted[1 : len(quoted)-1]
	inQuery := url.QueryEscape(value)
	inPath := strings.ReplaceAll(inQuery, "+", "%20")
	all := []string{
		value, string(asJSON[1 : len(asJSON)-1]), quoted, escapeNonASCII(quoted),
		inQuery, inPath, strings.ReplaceAll(inPath, "%2F", "/"),
	}
	for line := range strings.Lines(value) {
		line = strings.TrimSpace(line)
		if len(line) >= shortestLine && len(line) < Window {
			all = append(all, line)
		}
	}
	// Inside longer base64, as of HTTP's basic authentication, a value starts at any of a group's three bytes.
	for skip := range min(3, len(value)) {
		for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
			if encoded := encoding.EncodeToString([]byte(value[skip:])); len(encoded) >= Window {
				all = append(all, encoded)
			}
		}
	}
	return slices.Compact(all)
}

// escapeNonASCII spells characters as Python's JSON does.
func escapeNonASCII(text string) string {
	var escaped []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		if unit < utf8.RuneSelf {
			escaped = append(escaped, byte(unit))
		} else {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return string(escaped)
}

// Hide returns the text without secrets.
func (f *Filter) Hide(text string) string { return f.HidePart(text, 0, len(text)) }

// HidePart returns text[from:to] without secrets, even those that only begin or end in that part.
func (f *Filter) HidePart(text string, from, to int) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current.parts == nil {
		return text[from:to]
	}
	var out strings.Builder
	hiddenUntil, masked := 0, false
	for i := range to {
		hiddenUntil = max(hiddenUntil, i+f.match(text[i:]))
		switch {
		case i < from:
		case i >= hiddenUntil:
			out.WriteByte(text[i])
			masked = false
		case !masked:
			out.WriteString(Mask)
			masked = true
		}
	}
	return strings.ToValidUTF8(out.String(), "") // a part may end inside a character
}

// match returns the length of the longest part with which text starts, or zero.
func (f *Filter) match(text string) int {
	for length := min(len(text), Window); length > 0; length-- {
		if f.lengths[length] && (f.current.has(text[:length]) || f.previous.has(text[:length])) {
			return length
		}
	}
	return 0
}

func (g *generation) has(part string) bool {
	_, found := g.parts[part]
	return found
}
