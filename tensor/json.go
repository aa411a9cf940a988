package tensor

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const jsonSpace = " \t\r\n"

var errNotObject = errors.New("expected an object")

// unmarshal decodes a header, and words an error without Go's types. Unlike encoding/json,
// it refuses duplicate keys and bad escapes, which change what a header means.
func unmarshal(doc []byte, value any) error {
	err := json.Unmarshal(doc, value)
	if _, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("invalid JSON: %.400s", err)
	}
	if bad, ok := errors.AsType[*json.SemanticError](err); ok {
		var where string
		for key := range bad.JSONPointer.Tokens() {
			where += fmt.Sprintf("%.200q: ", key)
		}
		return fmt.Errorf("%s%w", where, cmp.Or(bad.Err, errNotObject))
	}
	return err
}

// jsonText is a string that refuses null, which the library would take for an empty one.
type jsonText string

func (s *jsonText) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	token, err := d.ReadToken()
	if err == nil && token.Kind() != jsontext.KindString {
		return fmt.Errorf("expected a string, found %.40q", token)
	}
	*s = jsonText(token.String())
	return err
}

// naturals is an array of non-negative integers that is no longer than a shape.
type naturals []int64

func (list *naturals) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	if token, err := d.ReadToken(); err != nil || token.Kind() != jsontext.KindBeginArray {
		return cmp.Or(err, errors.New("expected an array"))
	}
	for d.PeekKind() != jsontext.KindEndArray {
		if len(*list) == MaxRank {
			return fmt.Errorf("more than %d numbers", MaxRank)
		}
		digits, errRead := d.ReadValue()
		n, err := parseNatural(string(digits))
		if err != nil {
			return cmp.Or(errRead, err)
		}
		*list = append(*list, n)
	}
	_, err := d.ReadToken()
	return err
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
