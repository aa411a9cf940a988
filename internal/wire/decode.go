package wire

import (
	"errors"
	"fmt"
	"io"
	"math"
	"unicode/utf8"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// maxListed bounds the elements of all the lists of a frame. A nil takes one byte
// and decodes to sixteen or more, so lists of lists could fill a gigabyte.
const maxListed = 1 << 21

// decoder reads values by their schema. The library reads the headers, and
// the decoder checks each length before it takes the bytes or makes the list.
type decoder struct {
	in      input
	msgpack msgpack.Decoder
	listed  int // elements of the frame's lists, read so far
	tables  *knownTables
}

func newDecoder() *decoder {
	d := new(decoder)
	d.msgpack.Reset(&d.in)
	return d
}

// input is a reader that can also lend its bytes without a copy.
type input struct {
	bytes  []byte
	offset int
}

func (in *input) rest() []byte { return in.bytes[in.offset:] }

// peek returns the code of the next value. At the end it returns one that no value has.
func (in *input) peek() byte {
	if in.offset == len(in.bytes) {
		return 0xc1
	}
	return in.bytes[in.offset]
}

func (in *input) take(n int) ([]byte, error) {
	if n < 0 || n > len(in.rest()) {
		return nil, io.ErrUnexpectedEOF
	}
	taken := in.rest()[:n:n]
	in.offset += n
	return taken, nil
}

func (in *input) Read(p []byte) (int, error) {
	taken, err := in.take(len(p))
	return copy(p, taken), err
}

func (in *input) ReadByte() (byte, error) {
	if in.offset == len(in.bytes) {
		return 0, io.ErrUnexpectedEOF
	}
	in.offset++
	return in.bytes[in.offset-1], nil
}

func (in *input) UnreadByte() error {
	in.offset--
	return nil
}

// frame reads a frame. With an error it still returns one, which tells the kind.
func (d *decoder) frame() (Frame, error) {
	d.listed = 0
	n, err := d.msgpack.DecodeArrayLen()
	if n < 0 {
		err = errors.New("it is nil, and not an array")
	}
	var k uint64
	if err == nil && n > 0 {
		k, err = d.number(math.MaxUint32)
		n--
	}
	if err != nil {
		return &Unknown{}, err
	}
	f, s := newFrame(kind(k))
	return f, d.array(s, valueOf(f), n)
}

// array reads an array's last n elements into a struct, and skips those that it has no field for.
func (d *decoder) array(s *schema, v value, n int) error {
	known := s.fields[:min(n, len(s.fields))]
	for i := range known {
		if err := d.value(&known[i], v.at(known[i].offset)); err != nil {
			return err
		}
	}
	for left := n - len(known); left > 0; left-- {
		inner, err := d.skip()
		if err != nil {
			return err
		}
		left += inner
	}
	return nil
}

// value reads into v, which is zero and stays so if the value is nil.
func (d *decoder) value(s *schema, v value) (err error) {
	if d.in.peek() == msgpcode.Nil {
		return d.msgpack.DecodeNil()
	}
	switch s.form {
	case formNumber:
		n, err := d.number(s.most)
		v.setNumber(s.size, n)
		return err
	case formBool:
		*as[bool](v), err = d.msgpack.DecodeBool()
		return err
	case formString:
		text, err := d.text()
		*as[string](v) = string(text)
		return err
	case formBytes:
		return d.blob(as[[]byte](v))
	case formNames:
		return d.blob(&as[Table](v).Names)
	case formSpecs:
		return d.specs(as[Table](v))
	case formList:
		return d.list(s, v)
	case formIndices:
		return d.indices(as[Indices](v))
	case formMetadata:
		start := d.in.offset
		err := d.pairs(func(_, _ []byte) {})
		*as[Metadata](v) = d.in.bytes[start:d.in.offset:d.in.offset]
		return err
	}
	n, err := d.msgpack.DecodeArrayLen()
	if err != nil {
		return err
	}
	return d.array(s, v, n)
}

func (d *decoder) blob(into *[]byte) (err error) {
	if !msgpcode.IsBin(d.in.peek()) {
		return d.expected("bytes")
	}
	*into, err = d.bytes()
	return err
}

func (d *decoder) specs(t *Table) error {
	if err := d.blob(&t.Specs); err != nil || len(t.Specs)%8 != 1 {
		return err
	}
	if d.tables == nil {
		d.tables = new(knownTables)
	}
	return d.tables.resolve(t)
}

func (d *decoder) expected(what string) error {
	if len(d.in.rest()) == 0 {
		return io.ErrUnexpectedEOF
	}
	return fmt.Errorf("it has the code %#x in place of %s", d.in.peek(), what)
}

// number reads an integer from zero to most. It reads the unsigned forms in place, because
// frames are mostly numbers, and the library copies each to a buffer of its own first.
func (d *decoder) number(most uint64) (n uint64, err error) {
	switch code := d.in.peek(); {
	case code <= msgpcode.PosFixedNumHigh:
		n = uint64(code)
		d.in.offset++
	case code >= msgpcode.Uint8 && code <= msgpcode.Uint64:
		d.in.offset++
		var digits []byte
		digits, err = d.in.take(1 << (code - msgpcode.Uint8))
		for _, digit := range digits {
			n = n<<8 | uint64(digit)
		}
	default:
		n, err = d.msgpack.DecodeUint64()
		if int64(n) < 0 {
			return 0, fmt.Errorf("the number %d is negative", int64(n))
		}
	}
	if n > most {
		return 0, fmt.Errorf("the number %d is out of range", n)
	}
	return n, err
}

// bytes reads a string or bytes, without a copy. As number does, it reads the usual short forms in place.
func (d *decoder) bytes() ([]byte, error) {
	if rest := d.in.rest(); msgpcode.IsFixedString(d.in.peek()) {
		d.in.offset++
		return d.in.take(int(rest[0] & msgpcode.FixedStrMask))
	} else if len(rest) > 1 && rest[0] == msgpcode.Bin8 {
		d.in.offset += 2
		return d.in.take(int(rest[1]))
	}
	n, err := d.msgpack.DecodeBytesLen()
	if err != nil {
		return nil, err
	}
	return d.in.take(n)
}

func (d *decoder) text() ([]byte, error) {
	if !msgpcode.IsString(d.in.peek()) {
		return nil, d.expected("a string")
	}
	text, err := d.bytes()
	if !utf8.Valid(text) {
		return nil, errors.New("a string is not valid UTF-8")
	}
	return text, err
}

// length reads the length of a list, and checks it against the input and the limits.
func (d *decoder) length(limit uint64) (int, error) {
	n, err := d.msgpack.DecodeArrayLen()
	if err != nil {
		return 0, err
	}
	if uint64(n) > limit || n > len(d.in.rest()) {
		return 0, fmt.Errorf("a list of %d elements is longer than its frame or the limit of %d", n, limit)
	}
	d.listed += n
	if d.listed > maxListed {
		return 0, fmt.Errorf("its lists have more than %d elements, which is the limit", maxListed)
	}
	return n, nil
}

func (d *decoder) list(s *schema, v value) error {
	n, err := d.length(s.most)
	if n == 0 {
		return err
	}
	v.makeSlice(s.goType, n)
	array, _ := v.elements()
	for i := 0; i < n && err == nil; i++ {
		err = d.value(s.element, array.at(uintptr(i)*s.element.size))
	}
	return err
}

func (d *decoder) indices(x *Indices) error {
	n, err := d.length(MaxLoopDepth)
	x.Depth = uint8(n)
	for i := 0; i < n && err == nil; i++ {
		var index uint64
		index, err = d.number(math.MaxUint32)
		x.At[i] = uint32(index)
	}
	return err
}

// pairs reads a map of strings to strings.
func (d *decoder) pairs(visit func(key, value []byte)) error {
	if !isMap(d.in.peek()) {
		return d.expected("a map")
	}
	n, err := d.msgpack.DecodeMapLen()
	if err != nil {
		return err
	}
	for range n {
		key, err := d.text()
		if err != nil {
			return err
		}
		value, err := d.text()
		if err != nil {
			return err
		}
		visit(key, value)
	}
	return nil
}

func isMap(code byte) bool {
	return msgpcode.IsFixedMap(code) || code == msgpcode.Map16 || code == msgpcode.Map32
}

// skip passes over a value, or over the header of an array or map, and then returns how
// many values that holds. The library's Skip would recurse, and would copy long values.
func (d *decoder) skip() (inner int, err error) {
	switch code := d.in.peek(); {
	case msgpcode.IsFixedArray(code) || code == msgpcode.Array16 || code == msgpcode.Array32:
		inner, err = d.msgpack.DecodeArrayLen()
	case isMap(code):
		inner, err = d.msgpack.DecodeMapLen()
		inner *= 2
	case msgpcode.IsString(code) || msgpcode.IsBin(code):
		_, err = d.bytes()
	case msgpcode.IsExt(code):
		var size int
		_, size, err = d.msgpack.DecodeExtHeader()
		if err == nil {
			_, err = d.in.take(size)
		}
	default:
		err = d.msgpack.Skip()
	}
	return inner, err
}
