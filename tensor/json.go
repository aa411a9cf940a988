package tensor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

const jsonSpace = " \t\r\n"

// jsonCursor walks a document that is known to be valid JSON. Decoding into
// maps and structs would hide duplicate keys, match field names in any case and
// repair bad escapes, and each of those changes what a header means.
type jsonCursor struct {
	doc []byte
	at  int
}

// newJSONCursor validates a copy of doc, which may be in a file that another
// process can change.
func newJSONCursor(doc []byte) (*jsonCursor, error) {
	doc = bytes.Clone(doc)
	if !utf8.Valid(doc) {
		return nil, errors.New("invalid UTF-8")
	}
	if !json.Valid(doc) {
		return nil, fmt.Errorf("invalid JSON: %w", json.Unmarshal(doc, new(struct{})))
	}
	return &jsonCursor{doc: doc}, nil
}

// peek moves to the next token and returns its first byte. In valid JSON,
// commas and colons say no more than spaces do.
func (c *jsonCursor) peek() byte {
	for c.doc[c.at] <= ' ' || c.doc[c.at] == ',' || c.doc[c.at] == ':' {
		c.at++
	}
	return c.doc[c.at]
}

// token returns the next bracket, quoted string, number or literal.
func (c *jsonCursor) token() []byte {
	first := c.peek()
	start := c.at
	c.at++
	switch first {
	case '{', '}', '[', ']':
	case '"':
		for ; c.doc[c.at] != '"'; c.at++ {
			if c.doc[c.at] == '\\' {
				c.at++
			}
		}
		c.at++
	default:
		for c.at < len(c.doc) && strings.IndexByte(",]}"+jsonSpace, c.doc[c.at]) < 0 {
			c.at++
		}
	}
	return c.doc[start:c.at]
}

// skip passes over one value.
func (c *jsonCursor) skip() {
	for depth := 0; ; {
		switch c.token()[0] {
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		}
		if depth == 0 {
			return
		}
	}
}

// object calls member with each key of an object. It must consume the value.
func (c *jsonCursor) object(member func(key string) error) error {
	if token := c.token(); token[0] != '{' {
		return fmt.Errorf("expected an object, found %.40s", token)
	}
	for c.peek() != '}' {
		key, err := c.text()
		if err != nil {
			return err
		}
		if err := member(key); err != nil {
			return err
		}
	}
	c.at++
	return nil
}

// text reads a string.
func (c *jsonCursor) text() (string, error) {
	token := c.token()
	if token[0] != '"' {
		return "", fmt.Errorf("expected a string, found %.40s", token)
	}
	if bytes.IndexByte(token, '\\') < 0 {
		return string(token[1 : len(token)-1]), nil
	}
	if hasLoneSurrogate(token) {
		return "", fmt.Errorf("invalid UTF-8: %.200s escapes half of a surrogate pair", token)
	}
	var text string
	err := json.Unmarshal(token, &text)
	return text, err
}

func hasLoneSurrogate(token []byte) bool {
	// escaped returns the code unit of a \u escape at i, or 0 if none is there.
	escaped := func(i int) rune {
		if token[i] != '\\' || token[i+1] != 'u' {
			return 0
		}
		unit, _ := strconv.ParseUint(string(token[i+2:i+6]), 16, 16) // valid JSON has four digits here
		return rune(unit)
	}
	for i := 0; i < len(token); i++ {
		if unit := escaped(i); utf16.IsSurrogate(unit) {
			i += len(`\ud800`)
			if utf16.DecodeRune(unit, escaped(i)) == unicode.ReplacementChar {
				return true
			}
		} else if token[i] == '\\' {
			i++
		}
	}
	return false
}

// naturals appends an array of at most limit non-negative integers to list.
func (c *jsonCursor) naturals(list []int64, limit int) ([]int64, error) {
	if token := c.token(); token[0] != '[' {
		return nil, fmt.Errorf("expected an array, found %.40s", token)
	}
	for count := 0; c.peek() != ']'; count++ {
		if count == limit {
			return nil, fmt.Errorf("more than %d numbers", limit)
		}
		n, err := parseNatural(string(c.token()))
		if err != nil {
			return nil, err
		}
		list = append(list, n)
	}
	c.at++
	return list, nil
}

func parseNatural(digits string) (int64, error) {
	n, err := strconv.ParseUint(digits, 10, 63)
	switch {
	case errors.Is(err, strconv.ErrRange):
		return 0, fmt.Errorf("%.40s overflows 64 bits", digits)
	case err != nil:
		return 0, fmt.Errorf("expected a non-negative integer, found %.40q", digits)
	}
	return int64(n), nil
}

// appendJSONString escapes only what JSON requires, as the reference
// safetensors writer does.
func appendJSONString(b []byte, s string) []byte {
	const special, escapes = "\"\\\b\f\n\r\t", `"\bfnrt`
	b = append(b, '"')
	for _, c := range []byte(s) {
		if c >= ' ' && c != '"' && c != '\\' {
			b = append(b, c)
		} else if i := strings.IndexByte(special, c); i >= 0 {
			b = append(b, '\\', escapes[i])
		} else {
			b = fmt.Appendf(b, `\u%04x`, c)
		}
	}
	return append(b, '"')
}
