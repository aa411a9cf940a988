// Package wire defines the frames that clients and workers exchange, and their
// encoding. docs/internals/protocol.md describes what they mean.
//
// A frame is a msgpack array: its kind, then its fields in a fixed order. A
// reader skips fields beyond those it knows and takes missing ones as zero, so
// a frame may only ever grow at its end. Decoding never panics, and never
// sizes an allocation by a length that it has not checked against the input.
package wire

import (
	"errors"
	"fmt"
	"math"
	"unicode/utf8"

	"github.com/tinylib/msgp/msgp"
)

// Append appends the encoding of f to buf.
func Append(buf []byte, f Frame) []byte {
	return new(Codec).Append(buf, f)
}

// Codec encodes and decodes frames. The zero value is ready; reusing one saves
// an allocation per frame. It is not safe for concurrent use.
//
// Each frame lists its fields once, in a method that serves both directions.
type Codec struct {
	buf     []byte
	reading bool
	fields  uint32 // of the current array: written so far, or left to read
	listed  int64  // elements of the frame's lists, read so far
	err     error
}

// maxListed bounds the elements of all the lists of a frame. A nil takes one byte
// and decodes to sixteen or more, so lists of lists could fill a gigabyte.
const maxListed = 1 << 21

// record is a struct that travels as an array of at most 15 fields.
type record interface {
	fields(c *Codec)
}

const fixarray = 0x90

// Append appends the encoding of f to buf.
func (c *Codec) Append(buf []byte, f Frame) []byte {
	start := len(buf)
	*c = Codec{buf: msgp.AppendUint32(append(buf, 0), uint32(f.kind())), fields: 1}
	f.fields(c)
	c.buf[start] = fixarray | byte(c.fields)
	buf, c.buf = c.buf, nil
	return buf
}

// Decode reads the frame at the start of buf and returns what follows it. The
// frame's byte fields point into buf.
func (c *Codec) Decode(buf []byte) (Frame, []byte, error) {
	*c = Codec{reading: true}
	c.fields, c.buf, c.err = msgp.ReadArrayHeaderBytes(buf)
	var k kind
	unsigned(c, &k)
	f := newFrame(k)
	f.fields(c)
	c.skipRest()
	buf, c.buf = c.buf, nil
	if c.err != nil {
		return nil, nil, Errorf(Invalid, "malformed %s frame: %v", Name(f), c.err)
	}
	return f, buf, nil
}

// next steps to the next field, and reports whether there is one to handle.
func (c *Codec) next() bool {
	if !c.reading {
		c.fields++
		return true
	}
	if c.err != nil || c.fields == 0 {
		return false
	}
	c.fields--
	if msgp.IsNil(c.buf) {
		c.buf = c.buf[1:]
		return false
	}
	return true
}

// skipRest passes over unknown fields, without recursion however deep they nest.
func (c *Codec) skipRest() {
	for left := uint64(c.fields); left > 0 && c.err == nil; left-- {
		var n uint32
		switch msgp.NextType(c.buf) {
		case msgp.ArrayType:
			n, c.buf, c.err = msgp.ReadArrayHeaderBytes(c.buf)
			left += uint64(n)
		case msgp.MapType:
			n, c.buf, c.err = msgp.ReadMapHeaderBytes(c.buf)
			left += 2 * uint64(n)
		default:
			c.buf, c.err = msgp.Skip(c.buf)
		}
	}
}

func unsigned[T ~uint8 | ~uint32 | ~uint64 | ~int | ~int64](c *Codec, p *T) {
	switch {
	case !c.next():
	case !c.reading:
		c.buf = msgp.AppendUint64(c.buf, uint64(*p))
	default:
		var v uint64
		v, c.buf, c.err = msgp.ReadUint64Bytes(c.buf)
		if *p = T(v); c.err == nil && (*p < 0 || uint64(*p) != v) {
			c.err = fmt.Errorf("the number %d is out of range", v)
		}
	}
}

func flag(c *Codec, p *bool) {
	switch {
	case !c.next():
	case !c.reading:
		c.buf = msgp.AppendBool(c.buf, *p)
	default:
		*p, c.buf, c.err = msgp.ReadBoolBytes(c.buf)
	}
}

func text[T ~string](c *Codec, p *T) {
	switch {
	case !c.next():
	case !c.reading:
		c.buf = msgp.AppendString(c.buf, validText(string(*p)))
	default:
		*p = T(c.readText())
	}
}

func (c *Codec) readText() (s []byte) {
	if s, c.buf, c.err = msgp.ReadStringZC(c.buf); c.err == nil && !utf8.Valid(s) {
		c.err = errors.New("a string is not valid UTF-8")
	}
	return s
}

func blob[T ~[]byte](c *Codec, p *T) {
	switch {
	case !c.next():
	case !c.reading:
		c.buf = msgp.AppendBytes(c.buf, *p)
	default:
		var b []byte
		b, c.buf, c.err = msgp.ReadBytesZC(c.buf)
		*p = b[:len(b):len(b)]
	}
}

// nested codes a record as one field.
func nested[T any, P interface {
	*T
	record
}](c *Codec, p *T) {
	if !c.next() {
		return
	}
	outer := c.fields
	if c.reading {
		c.fields, c.buf, c.err = msgp.ReadArrayHeaderBytes(c.buf)
		P(p).fields(c)
		c.skipRest()
	} else {
		start := len(c.buf)
		c.buf, c.fields = append(c.buf, 0), 0
		P(p).fields(c)
		c.buf[start] = fixarray | byte(c.fields)
	}
	c.fields = outer
}

// list codes at most limit elements as one field.
func list[T any](c *Codec, p *[]T, limit int, element func(*Codec, *T)) {
	if !c.next() {
		return
	}
	outer := c.fields
	if c.reading {
		c.fields, c.buf, c.err = msgp.ReadArrayHeaderBytes(c.buf)
		if n := int64(c.fields); c.err == nil && n > int64(min(limit, len(c.buf))) {
			c.err = fmt.Errorf("a list of %d elements is longer than its frame or the limit of %d", n, limit)
		} else if c.listed += n; c.err == nil && c.listed > maxListed {
			c.err = fmt.Errorf("its lists have more than %d elements, which is the limit", maxListed)
		}
		if c.err == nil && c.fields > 0 {
			*p = make([]T, c.fields)
		}
	} else {
		c.buf = msgp.AppendArrayHeader(c.buf, uint32(min(len(*p), math.MaxUint32)))
	}
	for i := range *p {
		element(c, &(*p)[i])
	}
	c.fields = outer
}
