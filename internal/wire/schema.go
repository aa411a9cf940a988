package wire

import (
	"fmt"
	"reflect"
	"strconv"
)

// form is how a value travels.
type form uint8

const (
	formUint     form = iota
	formInt           // never negative
	formBool          // true or false
	formString        // valid UTF-8
	formBytes         // decoded without a copy
	formList          // an array, even if the slice is nil
	formStruct        // an array of its fields
	formInline        // its fields, among those of the struct that holds it
	formError         // a struct, or nil if there is no failure
	formIndices       // an array of the indices that count
	formMetadata      // a map, or nil if there is none
)

// forms has the types that do not travel as others of their kind do.
var forms = map[reflect.Type]form{
	reflect.TypeFor[Table]():     formInline,
	reflect.TypeFor[Extension](): formInline,
	reflect.TypeFor[Error]():     formError,
	reflect.TypeFor[Indices]():   formIndices,
	reflect.TypeFor[Metadata]():  formMetadata,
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
	fields  []schema // of a struct
	width   int      // elements that those fields take in an array
	element *schema  // of a list
	most    uint64   // the largest number, or the longest list
}

// schemaOf describes a type, and panics if a frame cannot hold it.
func schemaOf(t reflect.Type, tag reflect.StructTag, depth int) schema {
	if depth > maxDepth {
		panic(fmt.Sprintf("wire: %v nests too deep for a frame", t))
	}
	s := schema{form: formOf(t)}
	switch s.form {
	case formUint:
		s.most = 1<<t.Bits() - 1
	case formInt:
		s.most = 1<<(t.Bits()-1) - 1
	case formList:
		element := schemaOf(t.Elem(), tag, depth+1)
		if element.form == formInline {
			element.form = formStruct
		}
		s.element = &element
		s.most = limitOf(tag)
	case formStruct, formInline, formError:
		for field := range t.Fields() {
			if !field.IsExported() {
				panic(fmt.Sprintf("wire: %v.%s must be exported to travel in a frame", t, field.Name))
			}
			inner := schemaOf(field.Type, field.Tag, depth+1)
			s.fields = append(s.fields, inner)
			if inner.form == formInline {
				s.width += inner.width
			} else {
				s.width++
			}
		}
	}
	return s
}

func formOf(t reflect.Type) form {
	if special, ok := forms[t]; ok {
		return special
	}
	switch t.Kind() {
	case reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64:
		return formUint
	case reflect.Int, reflect.Int32, reflect.Int64:
		return formInt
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
