package tensor

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func npyFile(major byte, dict, data string) string {
	prefix := binary.LittleEndian.AppendUint32(append([]byte("\x93NUMPY"), major, 0), uint32(len(dict)+1))
	if major == 1 {
		prefix = prefix[:10]
	}
	return string(prefix) + dict + "\n" + data
}

func npyDict(descr, shape string) string {
	return fmt.Sprintf("{'descr': %s, 'fortran_order': False, 'shape': %s, }", descr, shape)
}

func TestNPYCarriesOrRefusesEveryDType(t *testing.T) {
	descrs := map[DType]string{
		Bool: "|b1", U8: "|u1", I8: "|i1", U16: "<u2", I16: "<i2", U32: "<u4", I32: "<i4",
		U64: "<u8", I64: "<i8", F16: "<f2", F32: "<f4", F64: "<f8", C64: "<c8", C128: "<c16",
	}
	for i, d := range wireOrder {
		dtype := DType(i + 1)
		if descrs[dtype] == "" {
			x := Tensor{DType: dtype, Shape: []int64{8}, Data: noise(d.bits)}
			assert.ErrorContains(t, WriteNPY(&recorder{}, x), "npy has no "+d.name)
			continue
		}
		for tuple, shape := range map[string][]int64{"()": nil, "(3,)": {3}, "(2, 0)": {2, 0}, "(2, 3, 4)": {2, 3, 4}} {
			size, err := ByteSize(dtype, shape)
			require.NoError(t, err)
			x := Tensor{Name: "x", DType: dtype, Shape: shape, Data: noise(int(size))}
			var out bytes.Buffer
			require.NoError(t, WriteNPY(&out, x))
			require.Equal(t, npyFile(1, fmt.Sprintf("%-117s", npyDict("'"+descrs[dtype]+"'", tuple)), string(x.Data)), out.String())
			f, err := parse(out.Bytes(), "x")
			require.NoError(t, err)
			require.Equal(t, []Tensor{x}, f.Tensors)
		}
	}
}

func TestWriteNPYErrors(t *testing.T) {
	assert.ErrorContains(t, WriteNPY(&recorder{}, Tensor{DType: U8, DevicePtr: 1}), "device memory")
	for _, room := range []int{0, 128} {
		assert.ErrorIs(t, WriteNPY(&recorder{room: room}, Tensor{DType: U8, Data: []byte{1}}), errFull)
	}
}

var goodDicts = []string{
	npyDict("'|u1'", "(1, 2)"),
	npyDict("'>u1'", "(1L, 2L)"),
	npyDict("'u1'", "( 1 ,2, )"),
	`{"shape":(1,2),"descr":"=u1","fortran_order":False}`,
}

func TestNPYVersionsAndSpellings(t *testing.T) {
	for major := byte(1); major <= 3; major++ {
		for _, dict := range goodDicts {
			f, err := parse([]byte(npyFile(major, dict, "ab")), "x")
			require.NoError(t, err, dict)
			require.Equal(t, []Tensor{{Name: "x", DType: U8, Shape: []int64{1, 2}, Data: []byte("ab")}}, f.Tensors)
		}
	}
}

func TestFortranOrderIsAViewOfTheFile(t *testing.T) {
	file := []byte(npyFile(1, "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3, 2)}", "agciekbhdjfl"))
	f, err := parse(file, "x")
	require.NoError(t, err)
	x := f.Tensors[0]
	require.Equal(t, []int64{1, 2, 6}, x.Strides)
	require.Same(t, &file[len(file)-12], &x.Data[0])

	var out strings.Builder
	require.NoError(t, WriteNPY(&out, x))
	require.Equal(t, npyFile(1, fmt.Sprintf("%-117s", npyDict("'|u1'", "(2, 3, 2)")), "abcdefghijkl"), out.String())
}

// badDicts are npy headers for four bytes of data.
var badDicts = []struct{ dict, cause string }{
	{npyDict("'|O'", "()"), "pickle"},
	{npyDict("[('a', '<i4')]", "()"), "structured"},
	{npyDict("'<U1'", "()"), "Unicode strings"},
	{npyDict("'|S4'", "()"), "byte strings"},
	{npyDict("'<V2'", "(2,)"), "void"},
	{npyDict("'<c32'", "()"), "complex256"},
	{npyDict("'<f16'", "()"), "float128"},
	{npyDict("'<M8[ns]'", "()"), "datetime64"},
	{npyDict("''", "()"), "unknown dtype"},
	{npyDict("'<'", "()"), "unknown dtype"},
	{npyDict("'<i4'", "(-1,)"), "non-negative integer"},
	{npyDict("'<i4'", "(1 1)"), "a tuple of"},
	{npyDict("'<i4'", "[1]"), "a tuple of"},
	{npyDict("'<i4'", "(99999999999999999999,)"), "overflows"},
	{npyDict("'<i4'", "(4294967296, 4294967296)"), "overflows"},
	{npyDict("'<i4'", "("+strings.Repeat("1,", MaxRank+1)+")"), "rank 65"},
	{npyDict("'<i4'", "(2,)"), "truncated"},
	{npyDict("'<i2'", "()"), "trailing bytes"},
	{npyDict("'<i4'", "()") + "x", "the end of the header"},
	{"{'descr': '<i4', 'shape': ()}", "fortran_order is missing"},
	{"{'shape': (), 'shape': ()}", "duplicate key"},
	{"{'strides': ()}", `unknown or duplicate key "strides"`},
	{"{'fortran_order': 1}", "True or False"},
	{"{'shape' ()}", "'key': value"},
	{"{'shape", "'key': value"},
	{"{", "'key': value"},
	{"{'descr': '<i4' 'fortran_order': False, 'shape': ()}", "'key': value"},
	{"()", "expected a dict"},
}

func TestBadNPY(t *testing.T) {
	for _, c := range badDicts {
		_, err := parse([]byte(npyFile(1, c.dict, "1234")), "x")
		assert.ErrorContains(t, err, c.cause, c.dict)
	}
}
