package wire

import (
	"reflect"
	"unsafe"
)

// value is the address of a frame or of a part of one, whose schema says what lies there.
// The codec reaches fields by their offsets, because reflection would slow a small pass by a twelfth.
type value struct {
	address unsafe.Pointer
}

func valueOf(f Frame) value { return value{reflect.ValueOf(f).UnsafePointer()} }

// as returns the address of a value whose underlying type is T.
func as[T any](v value) *T { return (*T)(v.address) }

// at returns the part of a struct or an array that starts at an offset.
func (v value) at(offset uintptr) value { return value{unsafe.Add(v.address, offset)} }

// elements returns the array and the length of a slice of any type.
func (v value) elements() (value, int) {
	slice := *as[[]struct{}](v)
	return value{unsafe.Pointer(unsafe.SliceData(slice))}, len(slice)
}

// makeSlice gives n elements to a nil slice of the type t.
func (v value) makeSlice(t reflect.Type, n int) {
	switch t { // every pass has the first three, so they are spared the reflection
	case stringsType:
		*as[[]string](v) = make([]string, n)
	case passesType:
		*as[[]Pass](v) = make([]Pass, n)
	case deliveriesType:
		*as[[]Delivery](v) = make([]Delivery, n)
	default:
		slice := reflect.NewAt(t, v.address).Elem()
		slice.Grow(n)
		slice.SetLen(n)
	}
}

var (
	stringsType    = reflect.TypeFor[[]string]()
	passesType     = reflect.TypeFor[[]Pass]()
	deliveriesType = reflect.TypeFor[[]Delivery]()
)

// number reads an integer of the given size that is not negative.
func (v value) number(size uintptr) uint64 {
	switch size {
	case 1:
		return uint64(*as[uint8](v))
	case 2:
		return uint64(*as[uint16](v))
	case 4:
		return uint64(*as[uint32](v))
	}
	return *as[uint64](v)
}

// setNumber writes an integer of the given size.
func (v value) setNumber(size uintptr, n uint64) {
	switch size {
	case 1:
		*as[uint8](v) = uint8(n)
	case 2:
		*as[uint16](v) = uint16(n)
	case 4:
		*as[uint32](v) = uint32(n)
	default:
		*as[uint64](v) = n
	}
}
