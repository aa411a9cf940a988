package wire

import (
	"maps"
	"slices"
	"unicode/utf8"
)

// Metadata is a msgpack map of strings to strings, kept encoded because
// workers only pass it on. Nil is no metadata.
type Metadata []byte

// EncodeMetadata encodes m with its keys in order.
func EncodeMetadata(m map[string]string) (Metadata, error) {
	if len(m) == 0 {
		return nil, nil
	}
	e := newEncoder()
	_ = e.msgpack.EncodeMapLen(len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if !utf8.ValidString(key) || !utf8.ValidString(m[key]) {
			return nil, Errorf(Invalid, "metadata %.80q is not valid UTF-8", key)
		}
		_ = e.msgpack.EncodeString(key)
		_ = e.msgpack.EncodeString(m[key])
	}
	return Metadata(e.out), nil
}

// Map decodes metadata that came from EncodeMetadata or a decoded frame.
func (m Metadata) Map() map[string]string {
	if len(m) == 0 {
		return nil
	}
	d := newDecoder()
	d.in.bytes = m
	decoded := make(map[string]string)
	if err := d.pairs(func(key, value []byte) { decoded[string(key)] = string(value) }); err != nil {
		return nil
	}
	return decoded
}
