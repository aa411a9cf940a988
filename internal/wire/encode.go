package wire

import (
	"encoding/binary"
	"math"
	"strings"
	"unicode/utf8"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// encoder writes values by their schema. It ignores the library's errors, since
// those come only from the writer, and output has none.
type encoder struct {
	out     output
	msgpack *msgpack.Encoder
	tables  *knownTables // nil unless the other side keeps them too
}

func newEncoder() *encoder {
	e := new(encoder)
	e.msgpack = msgpack.NewEncoder(&e.out)
	return e
}

// output is a writer that appends to the caller's buffer.
type output []byte

func (o *output) Write(p []byte) (int, error) {
	*o = append(*o, p...)
	return len(p), nil
}

func (o *output) WriteByte(b byte) error {
	*o = append(*o, b)
	return nil
}

func (e *encoder) frame(f Frame) {
	k, s := describe(f)
	_ = e.msgpack.EncodeArrayLen(1 + len(s.fields))
	e.number(uint64(k))
	e.fields(s, valueOf(f))
}

func (e *encoder) fields(s *schema, v value) {
	for i := range s.fields {
		field := &s.fields[i]
		e.value(field, v.at(field.offset))
	}
}

func (e *encoder) value(s *schema, v value) {
	switch s.form {
	case formNumber:
		e.number(v.number(s.size))
	case formBool:
		e.out = append(e.out, msgpcode.False+*as[byte](v))
	case formString:
		_ = e.msgpack.EncodeString(validText(*as[string](v)))
	case formBytes:
		e.bytes(*as[[]byte](v))
	case formNames:
		e.table(*as[Table](v))
	case formSpecs: // they went with the names
	case formList:
		array, n := v.elements()
		_ = e.msgpack.EncodeArrayLen(n)
		for i := range uintptr(n) {
			e.value(s.element, array.at(i*s.element.size))
		}
	case formStruct, formError:
		if s.form == formError && as[Error](v).Code == "" {
			_ = e.msgpack.EncodeNil()
			return
		}
		_ = e.msgpack.EncodeArrayLen(len(s.fields))
		e.fields(s, v)
	case formIndices:
		list := as[Indices](v).List()
		_ = e.msgpack.EncodeArrayLen(len(list))
		for _, index := range list {
			_ = e.msgpack.EncodeUint(uint64(index))
		}
	case formMetadata:
		encoded := *as[Metadata](v)
		if len(encoded) == 0 {
			_ = e.msgpack.EncodeNil()
		}
		e.out = append(e.out, encoded...)
	}
}

// number writes the usual sizes in place, because frames are mostly numbers.
func (e *encoder) number(n uint64) {
	switch {
	case n <= uint64(msgpcode.PosFixedNumHigh):
		e.out = append(e.out, byte(n))
	case n > math.MaxUint16 && n <= math.MaxUint32:
		e.out = binary.BigEndian.AppendUint32(append(e.out, msgpcode.Uint32), uint32(n))
	default:
		_ = e.msgpack.EncodeUint(n)
	}
}

func (e *encoder) bytes(bytes []byte) {
	_ = e.msgpack.EncodeBytesLen(len(bytes))
	e.out = append(e.out, bytes...)
}

func (e *encoder) table(t Table) {
	if !e.tables.mayKeep(t) {
		e.bytes(t.Names)
		e.bytes(t.Specs)
		return
	}
	slot, rest := e.tables.keep(t)
	e.bytes(rest.Names)
	_ = e.msgpack.EncodeBytesLen(len(rest.Specs) + 1)
	e.out = append(append(e.out, rest.Specs...), slot)
}

// validText repairs text such as an error that quotes a file name, which the
// other side would refuse if it were not UTF-8.
func validText(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	return strings.ToValidUTF8(s, "\uFFFD")
}
