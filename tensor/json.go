package tensor

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

const jsonSpace = " \t\r\n"

// jsonCursor walks a document that is known to be valid JSON, so reading cannot fail.
// Unlike encoding/json, jsontext refuses duplicate keys and bad escapes, which change what a header means.
type jsonCursor struct{ *jsontext.Decoder }

// newJSONCursor validates a copy of doc, which may be in a file that another
// process can change.
func newJSONCursor(doc []byte) (jsonCursor, error) {
	value := jsontext.Value(bytes.Clone(doc))
	if err := value.Format(); err != nil {
		return jsonCursor{}, fmt.Errorf("invalid JSON: %.400s", err)
	}
	return jsonCursor{jsontext.NewDecoder(bytes.NewBuffer(value), jsontext.AllowDuplicateNames(true))}, nil
}

// expect reads a token of one kind, and returns its text.
func (c jsonCursor) expect(kind jsontext.Kind, what string) (string, error) {
	token, _ := c.ReadToken()
	if token.Kind() != kind {
		return "", fmt.Errorf("expected %s, found %.40q", what, token)
	}
	return token.String(), nil
}

func (c jsonCursor) text() (string, error) { return c.expect('"', "a string") }

// object calls member with each key of an object. It must consume the value.
func (c jsonCursor) object(member func(key string) error) error {
	_, err := c.expect('{', "an object")
	for err == nil && c.PeekKind() != '}' {
		key, _ := c.text()
		err = member(key)
	}
	_, _ = c.ReadToken()
	return err
}

// naturals reads an array of at most limit non-negative integers.
func (c jsonCursor) naturals(limit int) (list []int64, _ error) {
	if _, err := c.expect('[', "an array"); err != nil {
		return nil, err
	}
	for c.PeekKind() != ']' {
		if len(list) == limit {
			return nil, fmt.Errorf("more than %d numbers", limit)
		}
		digits, _ := c.ReadValue()
		n, err := parseNatural(string(digits))
		if err != nil {
			return nil, err
		}
		list = append(list, n)
	}
	_, err := c.ReadToken()
	return list, err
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
