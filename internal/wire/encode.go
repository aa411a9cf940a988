package wire

import (
	"reflect"
	"strings"
	"unicode/utf8"

	"github.com/vmihailenco/msgpack/v5"
)

// encoder writes values by their schema. It ignores the library's errors, since
// those come only from the writer, and output has none.
type encoder struct {
	out     output
	msgpack *msgpack.Encoder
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
	_ = e.msgpack.EncodeArrayLen(1 + s.width)
	_ = e.msgpack.EncodeUint(uint64(k))
	e.fields(s, reflect.ValueOf(f).Elem())
}

func (e *encoder) fields(s *schema, v reflect.Value) {
	for i := range s.fields {
		e.value(&s.fields[i], v.Field(i))
	}
}

func (e *encoder) value(s *schema, v reflect.Value) {
	switch s.form {
	case formUint:
		_ = e.msgpack.EncodeUint(v.Uint())
	case formInt:
		_ = e.msgpack.EncodeUint(uint64(v.Int()))
	case formBool:
		_ = e.msgpack.EncodeBool(v.Bool())
	case formString:
		_ = e.msgpack.EncodeString(validText(v.String()))
	case formBytes:
		_ = e.msgpack.EncodeBytesLen(v.Len())
		e.out = append(e.out, v.Bytes()...)
	case formList:
		_ = e.msgpack.EncodeArrayLen(v.Len())
		for i := range v.Len() {
			e.value(s.element, v.Index(i))
		}
	case formStruct, formError:
		if s.form == formError && v.Field(0).String() == "" {
			_ = e.msgpack.EncodeNil()
			return
		}
		_ = e.msgpack.EncodeArrayLen(s.width)
		e.fields(s, v)
	case formInline:
		e.fields(s, v)
	case formIndices:
		list := v.Addr().Interface().(*Indices).List()
		_ = e.msgpack.EncodeArrayLen(len(list))
		for _, index := range list {
			_ = e.msgpack.EncodeUint(uint64(index))
		}
	case formMetadata:
		if v.Len() == 0 {
			_ = e.msgpack.EncodeNil()
		}
		e.out = append(e.out, v.Bytes()...)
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
