package tensor

import "fmt"

// DType is an element type. The numbers travel on the wire and never change.
type DType uint8

// The element types: those of the safetensors format, and C128, which it lacks.
const (
	Bool DType = iota + 1
	U8
	I8
	U16
	I16
	U32
	I32
	U64
	I64
	F16
	BF16
	F32
	F64
	C64
	F8E4M3
	F8E5M2
	F8E4M3FNUZ
	F8E5M2FNUZ
	F8E8M0
	F6E2M3
	F6E3M2
	F4
	C128
)

var dtypes = [...]struct {
	name string
	bits uint8
}{
	Bool: {"BOOL", 8},
	U8:   {"U8", 8}, I8: {"I8", 8},
	U16: {"U16", 16}, I16: {"I16", 16},
	U32: {"U32", 32}, I32: {"I32", 32},
	U64: {"U64", 64}, I64: {"I64", 64},
	F16: {"F16", 16}, BF16: {"BF16", 16},
	F32: {"F32", 32}, F64: {"F64", 64}, C64: {"C64", 64},
	F8E4M3: {"F8_E4M3", 8}, F8E5M2: {"F8_E5M2", 8},
	F8E4M3FNUZ: {"F8_E4M3FNUZ", 8}, F8E5M2FNUZ: {"F8_E5M2FNUZ", 8},
	F8E8M0: {"F8_E8M0", 8},
	F6E2M3: {"F6_E2M3", 6}, F6E3M2: {"F6_E3M2", 6},
	F4:   {"F4", 4},
	C128: {"C128", 128},
}

// Bits returns the width of one element, or 0 for an unknown type.
func (d DType) Bits() int {
	if int(d) >= len(dtypes) {
		return 0
	}
	return int(dtypes[d].bits)
}

// String returns the type's name, such as "BF16", as safetensors spells it.
func (d DType) String() string {
	if d.Bits() == 0 {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypes[d].name
}

// ParseDType returns the type with the given name.
func ParseDType(name string) (DType, error) {
	for d := Bool; int(d) < len(dtypes); d++ {
		if dtypes[d].name == name {
			return d, nil
		}
	}
	return 0, fmt.Errorf("unknown dtype %.40q", name)
}
