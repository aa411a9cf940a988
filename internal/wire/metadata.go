package wire

import (
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tinylib/msgp/msgp"
)

// Metadata is a msgpack map of strings to strings, kept encoded because
// workers only pass it on. Nil is no metadata.
type Metadata []byte

// EncodeMetadata encodes m with its keys in order.
func EncodeMetadata(m map[string]string) (Metadata, error) {
	if len(m) == 0 {
		return nil, nil
	}
	buf := msgp.AppendMapHeader(nil, uint32(len(m)))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if !utf8.ValidString(key) || !utf8.ValidString(m[key]) {
			return nil, Errorf(Invalid, "metadata %.80q is not valid UTF-8", key)
		}
		buf = msgp.AppendString(msgp.AppendString(buf, key), m[key])
	}
	return buf, nil
}

// Map decodes metadata that came from EncodeMetadata or a decoded frame.
func (m Metadata) Map() map[string]string {
	n, rest, err := msgp.ReadMapHeaderBytes(m)
	if err != nil {
		return nil
	}
	decoded := make(map[string]string)
	for range n {
		var key string
		key, rest, _ = msgp.ReadStringBytes(rest)
		decoded[key], rest, _ = msgp.ReadStringBytes(rest)
	}
	return decoded
}

func metadata(c *Codec, p *Metadata) {
	switch {
	case !c.next():
	case !c.reading && len(*p) == 0:
		c.buf = msgp.AppendNil(c.buf)
	case !c.reading:
		c.buf = append(c.buf, *p...)
	default:
		start := c.buf
		var n uint32
		n, c.buf, c.err = msgp.ReadMapHeaderBytes(c.buf)
		for left := 2 * uint64(n); left > 0 && c.err == nil; left-- {
			c.readText()
		}
		if size := len(start) - len(c.buf); c.err == nil {
			*p = start[:size:size]
		}
	}
}

// validText repairs text such as an error that quotes a file name, which the
// other side would refuse if it were not UTF-8.
func validText(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	return strings.ToValidUTF8(s, "\uFFFD")
}
