package wire

import (
	"fmt"
	"reflect"
	"strconv"
)

// form is how a value travels.
type form uint8

const (
	formNumber   form = iota // never negative
	formBool                 // true or false
	formString               // valid UTF-8
	formBytes                // decoded without a copy
	formNames                // the first column of a Table
	formSpecs                // the second; the offset of both is the Table's
	formList                 // an array, even if the slice is nil
	formStruct               // an array of its fields
	formError                // a struct, or nil if there is no failure
	formIndices              // an array of the indices that count
	formMetadata             // a map, or nil if there is none
)

// forms has the types that do not travel as others of their kind do.
var forms = map[reflect.Type]form{
	reflect.TypeFor[Error]():    formError,
	reflect.TypeFor[Indices]():  formIndices,
	reflect.TypeFor[Metadata](): formMetadata,
}

// limits has the constants that a list's `limit` tag may name in place of a number.
var limits = map[string]uint64{
	"":                MaxPasses,
	"MaxTensors":      MaxTensors,
	"MaxGraphWorkers": MaxGraphWorkers,
	"MaxHolders":      MaxHolders,
	"MaxLogBatch":     MaxLogBatch,
	"MaxAdvertised":   MaxAdvertised,
}

// maxDepth bounds how deep a frame's types nest, and with that the decoder's stack.
const maxDepth = 16

// schema says how the values of one type travel.
//
// The library's own struct decoder cannot serve: it refuses an array with more or fewer
// fields than the struct has, and allocates whatever length the input claims.
type schema struct {
	form    form
	goType  reflect.Type
	size    uintptr
	offset  uintptr  // in the struct that holds it
	most    uint64   // the largest number, or the longest list
	fields  []schema // of a struct
	element *schema  // of a list
}

// schemaOf describes a type, and panics if a frame cannot hold it.
func schemaOf(t reflect.Type, tag reflect.StructTag, depth int) schema {
	if depth > maxDepth {
		panic(fmt.Sprintf("wire: %v nests too deep for a frame", t))
	}
	s := schema{form: formOf(t), goType: t, size: t.Size()}
	switch s.form {
	case formNumber:
		s.most = 1<<t.Bits() - 1
		if reflect.Zero(t).CanInt() {
			s.most /= 2
		}
	case formList:
		s.element = new(schemaOf(t.Elem(), tag, depth+1))
		s.most = limitOf(tag)
	case formStruct, formError:
		s.fields = fieldsOf(t, 0, depth+1)
	}
	return s
}

// fieldsOf describes the fields of a struct that starts at an offset. A Table's two
// columns count as two fields, and an embedded struct's fields count as its own.
func fieldsOf(t reflect.Type, offset uintptr, depth int) (fields []schema) {
	for field := range t.Fields() {
		if at := offset + field.Offset; field.Type == reflect.TypeFor[Table]() {
			fields = append(fields, schema{form: formNames, offset: at}, schema{form: formSpecs, offset: at})
			continue
		}
		if field.Anonymous && formOf(field.Type) == formStruct {
			fields = append(fields, fieldsOf(field.Type, offset+field.Offset, depth)...)
			continue
		}
		s := schemaOf(field.Type, field.Tag, depth)
		s.offset = offset + field.Offset
		fields = append(fields, s)
	}
	return fields
}

func formOf(t reflect.Type) form {
	if special, ok := forms[t]; ok {
		return special
	}
	switch t.Kind() {
	case reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64, reflect.Int, reflect.Int64:
		return formNumber
	case reflect.Bool:
		return formBool
	case reflect.String:
		return formString
	case reflect.Struct:
		return formStruct
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return formBytes
		}
		return formList
	}
	panic(fmt.Sprintf("wire: a frame cannot hold a %v", t))
}

func limitOf(tag reflect.StructTag) uint64 {
	if limit, ok := limits[tag.Get("limit")]; ok {
		return limit
	}
	limit, err := strconv.ParseUint(tag.Get("limit"), 10, 32)
	if err != nil {
		panic(fmt.Sprintf("wire: the tag %s names no limit", tag))
	}
	return limit
}
