package tensor

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func safetensorsFile(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

// u8Entry is the header entry of a vector of bytes.
func u8Entry(name string, begin, end int64) string {
	return fmt.Sprintf(`"%s":{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, name, end-begin, begin, end)
}

func requireRoundTrip(t require.TestingT, tensors []Tensor, metadata map[string]string) *File {
	var out bytes.Buffer
	require.NoError(t, WriteSafetensors(&out, tensors, metadata))
	f, err := parse(out.Bytes(), "")
	require.NoError(t, err)
	require.Zero(t, binary.LittleEndian.Uint64(out.Bytes())%8)
	require.Equal(t, fmt.Sprintf("%q", metadata), fmt.Sprintf("%q", f.Metadata))

	contents := func(tensors []Tensor) map[string]string {
		m := make(map[string]string)
		for _, x := range tensors {
			m[x.Name] = fmt.Sprintf("%s%v %x", x.DType, x.Shape, packed(t, x))
		}
		return m
	}
	require.Len(t, f.Tensors, len(tensors))
	require.Equal(t, contents(tensors), contents(f.Tensors))
	return f
}

func TestSafetensorsCarriesEveryDType(t *testing.T) {
	var tensors []Tensor
	for i, d := range wireOrder {
		dtype := DType(i + 1)
		if dtype == C128 {
			continue
		}
		tensors = append(tensors,
			Tensor{Name: d.name, DType: dtype, Shape: []int64{3, 4}, Data: noise(12 * d.bits / 8)},
			Tensor{Name: d.name + ".empty", DType: dtype, Shape: []int64{3, 0}})
		if d.bits >= 8 {
			tensors = append(tensors,
				Tensor{Name: d.name + ".scalar", DType: dtype, Data: noise(d.bits / 8)},
				Tensor{Name: d.name + ".T", DType: dtype, Shape: []int64{4, 2}, Strides: []int64{1, 4}, Data: noise(d.bits)})
		}
	}
	offset := 0
	for _, x := range requireRoundTrip(t, tensors, map[string]string{"format": "pt"}).Tensors {
		assert.Zero(t, offset%max(x.DType.Bits()/8, 1), "%s is misaligned", x.Name)
		offset += len(x.Data)
	}
	requireRoundTrip(t, nil, nil)
}

func TestSafetensorsCarriesAnyText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		metadata := rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "metadata")
		var tensors []Tensor
		for name := range metadata {
			tensors = append(tensors, Tensor{Name: name, DType: U8, Shape: []int64{int64(len(name))}, Data: []byte(name)})
		}
		requireRoundTrip(t, tensors, metadata)
	})
}

func TestSafetensorsOutputIsCanonical(t *testing.T) {
	tensors := []Tensor{
		{Name: "b", DType: U8, Shape: []int64{1}, Data: []byte("B")},
		{Name: "<a>", DType: U8, Shape: []int64{1, 1}, Data: []byte("A")},
		{Name: "z", DType: F16, Data: []byte("ZZ")},
	}
	var out strings.Builder
	require.NoError(t, WriteSafetensors(&out, tensors, map[string]string{"y": "é&\"\\\n\x1f", "x": "{"}))
	require.Equal(t, safetensorsFile(`{"__metadata__":{"x":"{","y":"é&\"\\\n\u001f"},`+
		`"z":{"dtype":"F16","shape":[],"data_offsets":[0,2]},`+
		`"<a>":{"dtype":"U8","shape":[1,1],"data_offsets":[2,3]},`+
		`"b":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}}`, "ZZAB"), out.String())
	require.Equal(t, "b", tensors[0].Name, "the caller's slice is left in order")
}

func TestWriteSafetensorsStreamsFromData(t *testing.T) {
	x := Tensor{DType: U8, Shape: []int64{pieceSize + 1<<20}, Data: make([]byte, pieceSize+1<<20)}
	r := &recorder{room: 2 * pieceSize}
	require.NoError(t, WriteSafetensors(r, []Tensor{x}, nil))
	require.Same(t, &x.Data[pieceSize], r.starts[len(r.starts)-1])

	require.ErrorIs(t, WriteSafetensors(&recorder{room: pieceSize}, []Tensor{x}, nil), errFull)
	require.ErrorIs(t, WriteSafetensors(&recorder{}, nil, nil), errFull)
}

func TestWriteSafetensorsRefuses(t *testing.T) {
	good := Tensor{Name: "a", DType: U8, Data: []byte{1}}
	for cause, bad := range map[string]Tensor{
		`"a": duplicate name`:     good,
		"reserves this name":      {Name: "__metadata__", DType: U8, Data: []byte{1}},
		"invalid UTF-8":           {Name: "\xff", DType: U8, Data: []byte{1}},
		`"b": it is in device`:    {Name: "b", DType: U8, DevicePtr: 1},
		`"b": U8[] takes 1 bytes`: {Name: "b", DType: U8},
	} {
		var out bytes.Buffer
		assert.ErrorContains(t, WriteSafetensors(&out, []Tensor{good, bad}, nil), cause)
		assert.Zero(t, out.Len())
	}
	assert.ErrorContains(t, WriteSafetensors(&recorder{}, nil, map[string]string{"k": "\xff"}), `metadata "k" is invalid UTF-8`)
}

// untidySafetensors is valid, but as no canonical writer would make it.
var untidySafetensors = safetensorsFile("\n\t "+`{
	"wide" : {"data_offsets": [1, 9], "extra": {"dtype": [1, "]}", null]}, "shape": [], "dtype": "I64"},
	"__metadata__": null,
	`+u8Entry("last", 9, 9)+`, `+u8Entry(`\ud83d\ude00\\ud800\/`, 0, 1)+`, `+u8Entry("zero", 1, 1)+"}\r\n", "x12345678")

func TestUntidySafetensors(t *testing.T) {
	f := mustOpen(t, tempFile(t, "model.bin", untidySafetensors))
	require.Equal(t, []Tensor{
		{Name: `😀\ud800/`, DType: U8, Shape: []int64{1}, Data: []byte("x")},
		{Name: "zero", DType: U8, Shape: []int64{0}, Data: []byte{}},
		{Name: "wide", DType: I64, Data: []byte("12345678")},
		{Name: "last", DType: U8, Shape: []int64{0}, Data: []byte{}},
	}, f.Tensors)
	require.Nil(t, f.Metadata)
	first := f.Tensors[0].Data
	require.Equal(t, "x12345678", string(first[:cap(first)]))
}

func TestHeaderLengthThatLooksLikeAMagic(t *testing.T) {
	for _, magic := range []string{"\x80\x02", "\x80\x05", "PK", "PK\x03", "\x93N", "\x1f\x8b\x08", "{ ", "<h"} {
		length := binary.LittleEndian.Uint32([]byte(magic + "\x00\x00"))
		file := safetensorsFile(fmt.Sprintf("%-*s", length, "{"+u8Entry("a", 0, 1)+"}"), "A")
		require.True(t, strings.HasPrefix(file, magic))
		_, err := parse([]byte(file), "")
		assert.NoError(t, err, "%q", magic)
	}
	_, err := parse([]byte("PK\x03\x04\x00\x00\x00\x00{"), "")
	assert.ErrorContains(t, err, "truncated")
}

// badHeaders are safetensors headers for four bytes of data.
var badHeaders = []struct{ header, cause string }{
	{`{"a":`, "invalid JSON"},
	{`{} x`, "invalid JSON"},
	{"{" + u8Entry("\xff", 0, 4) + "}", "invalid UTF-8"},
	{"{" + u8Entry(`\ud800`, 0, 4) + "}", "surrogate"},
	{"{" + u8Entry(`\ud83d\ude00\ude00`, 0, 4) + "}", "surrogate"},
	{"{" + u8Entry("a", 0, 2) + "," + u8Entry(`\u0061`, 2, 4) + "}", `duplicate object member name "a"`},
	{"{" + u8Entry("a", 1, 4) + "}", "hole before it, from data offset 0 to 1"},
	{"{" + u8Entry("a", 0, 1) + "," + u8Entry("b", 2, 4) + "}", `"b": there is a hole`},
	{"{" + u8Entry("a", 0, 3) + "," + u8Entry("b", 2, 4) + "}", `"b": it overlaps "a"`},
	{"{" + u8Entry("a", 0, 4) + "," + u8Entry("b", 2, 2) + "}", `"b": it overlaps "a"`},
	{"{" + u8Entry("a", 0, 3) + "}", "trailing bytes"},
	{"{" + u8Entry("a", 0, 1<<50) + "}", "truncated"},
	{`{"__metadata__":{"k":"1","k":"2"}}`, `duplicate object member name "k"`},
	{`{"__metadata__":{},"__metadata__":{}}`, `duplicate object member name "__metadata__"`},
	{`{"__metadata__":{"k":1}}`, `"__metadata__": "k": expected a string`},
	{`{"__metadata__":{"k":null}}`, "expected a string"},
	{`{"__metadata__":[]}`, "expected an object"},
	{`{"a":4}`, `"a": expected an object`},
	{`{"a":{"DTYPE":"U8","shape":[4],"data_offsets":[0,4]}}`, "dtype is missing"},
	{`{"a":{"dtype":"I32","data_offsets":[0,4]}}`, "shape is missing"},
	{`{"a":{"dtype":"U8","dtype":"I8"}}`, `duplicate object member name "dtype"`},
	{`{"a":{"dtype":"F128"}}`, `unknown dtype "F128"`},
	{`{"a":{"dtype":"U8","shape":null}}`, "shape is missing"},
	{`{"a":{"shape":4}}`, `"a": "shape": expected an array`},
	{`{"a":{"shape":[null]}}`, "non-negative integer"},
	{`{"a":{"shape":[4,`, "invalid JSON"},
	{`{"a":null}`, `"a": dtype is missing`},
	{strings.Repeat(" ", sniffLen) + "null", "expected an object"},
	{`{"a":{"shape":[-4]}}`, "non-negative integer"},
	{`{"a":{"shape":[4.0]}}`, "non-negative integer"},
	{`{"a":{"shape":[9223372036854775808]}}`, "overflows"},
	{`{"a":{"shape":[` + strings.Repeat("1,", MaxRank) + `1]}}`, "more than 64"},
	{`{"a":{"dtype":"U8","shape":[4],"data_offsets":[4]}}`, "a begin and an end"},
	{`{"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, "overflows"},
	{`{"a":{"dtype":"F32","shape":[4],"data_offsets":[0,4]}}`, "takes 16 bytes"},
	{`{"a":{"dtype":"U8","shape":[4],"data_offsets":[4,0]}}`, "data_offsets are [4, 0]"},
	{`{"a":{"dtype":"F4","shape":[7],"data_offsets":[0,4]}}`, "whole number of bytes"},
}

func TestBadSafetensors(t *testing.T) {
	for _, c := range badHeaders {
		_, err := parse([]byte(safetensorsFile(c.header, "1234")), "")
		assert.ErrorContains(t, err, c.cause, c.header)
	}

	const step = 1<<60 - 1
	var entries []string
	for i := range int64(8) {
		entries = append(entries, u8Entry(fmt.Sprint(i), i*step, (i+1)*step))
	}
	_, err := parse([]byte(safetensorsFile("{"+strings.Join(entries, ",")+"}", "")), "")
	assert.ErrorContains(t, err, "total size of the tensors overflows")
}

func manyTensors(tb testing.TB, n int) []byte {
	tensors := make([]Tensor, n)
	for i := range tensors {
		tensors[i] = Tensor{Name: "layer." + strconv.Itoa(i), DType: I32, Data: binary.LittleEndian.AppendUint32(nil, uint32(i))}
	}
	var out bytes.Buffer
	require.NoError(tb, WriteSafetensors(&out, tensors, nil))
	return out.Bytes()
}

func TestManyTensors(t *testing.T) {
	const n = 20_000
	f, err := parse(manyTensors(t, n), "")
	require.NoError(t, err)
	require.Len(t, f.Tensors, n)
	for _, x := range f.Tensors {
		require.Equal(t, "layer."+strconv.Itoa(int(binary.LittleEndian.Uint32(x.Data))), x.Name)
	}
}

func BenchmarkParseSafetensors(b *testing.B) {
	for _, n := range []int{20_000, 200_000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			file := manyTensors(b, n)
			for b.Loop() {
				_, err := parse(file, "")
				require.NoError(b, err)
			}
		})
	}
}
