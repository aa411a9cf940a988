package tensor

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// wireOrder lists every dtype by its number on the wire, from 1.
var wireOrder = []struct {
	name string
	bits int
}{
	{"BOOL", 8}, {"U8", 8}, {"I8", 8}, {"U16", 16}, {"I16", 16}, {"U32", 32}, {"I32", 32}, {"U64", 64}, {"I64", 64},
	{"F16", 16}, {"BF16", 16}, {"F32", 32}, {"F64", 64}, {"C64", 64},
	{"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8},
	{"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4}, {"C128", 128},
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func packed(t require.TestingT, x Tensor) []byte {
	size, err := x.Size()
	require.NoError(t, err)
	dst := make([]byte, size)
	x.Pack(dst)
	return dst
}

func TestDTypes(t *testing.T) {
	for i, want := range wireOrder {
		dtype, err := ParseDType(want.name)
		require.NoError(t, err)
		assert.Equal(t, DType(i+1), dtype)
		assert.Equal(t, want.name, dtype.String())
		assert.Equal(t, want.bits, dtype.Bits())
		assert.Equal(t, dtype != C128, slices.Contains(writeOrder, dtype))
	}
	assert.Equal(t, "DType(0)", DType(0).String())
	assert.Zero(t, DType(len(wireOrder)+1).Bits())
	for _, name := range []string{"", "f32"} {
		_, err := ParseDType(name)
		assert.ErrorContains(t, err, "unknown dtype")
	}
}

func TestSize(t *testing.T) {
	type dims = []int64
	for name, c := range map[string]struct {
		tensor Tensor
		size   int64
		cause  string
	}{
		"dense":         {tensor: Tensor{DType: F32, Shape: dims{2, 3}, Data: noise(24)}, size: 24},
		"rank 0":        {tensor: Tensor{DType: I64, Data: noise(8)}, size: 8},
		"empty":         {tensor: Tensor{DType: F64, Shape: dims{1 << 62, 1 << 62, 0}}},
		"six bits":      {tensor: Tensor{DType: F6E2M3, Shape: dims{4}, Data: noise(3)}, size: 3},
		"device":        {tensor: Tensor{DType: F16, Shape: dims{4}, DevicePtr: 1}, size: 8},
		"strided":       {tensor: Tensor{DType: I16, Shape: dims{2, 2}, Strides: dims{5, 2}, Data: noise(16)}, size: 8},
		"broadcast":     {tensor: Tensor{DType: I16, Shape: dims{9}, Strides: dims{0}, Data: noise(2)}, size: 18},
		"strided empty": {tensor: Tensor{DType: I16, Shape: dims{0, 2}, Strides: dims{5, 2}}},

		"no dtype":        {tensor: Tensor{}, cause: "unknown dtype"},
		"short data":      {tensor: Tensor{DType: F32, Shape: dims{2}, Data: noise(7)}, cause: "takes 8 bytes, but its data has 7"},
		"long data":       {tensor: Tensor{DType: F32, Shape: dims{2}, Data: noise(9)}, cause: "takes 8 bytes, but its data has 9"},
		"negative dim":    {tensor: Tensor{DType: U8, Shape: dims{0, -1}}, cause: "negative dimension"},
		"high rank":       {tensor: Tensor{DType: U8, Shape: make(dims, MaxRank+1)}, cause: "rank 65"},
		"wraps to zero":   {tensor: Tensor{DType: U8, Shape: dims{1 << 32, 1 << 32}}, cause: "overflows"},
		"half a byte":     {tensor: Tensor{DType: F4, Shape: dims{3}, Data: noise(2)}, cause: "whole number of bytes"},
		"strided device":  {tensor: Tensor{DType: U8, Shape: dims{2}, Strides: dims{9}, DevicePtr: 1}, size: 2},
		"device wraps":    {tensor: Tensor{DType: U8, Shape: dims{2}, Strides: dims{9}, DevicePtr: 1<<64 - 9}, cause: "last address"},
		"strided F4":      {tensor: Tensor{DType: F4, Shape: dims{2}, Strides: dims{1}, Data: noise(1)}, cause: "narrower than a byte"},
		"missing stride":  {tensor: Tensor{DType: U8, Shape: dims{1, 1}, Strides: dims{1}, Data: noise(1)}, cause: "1 strides for 2"},
		"negative stride": {tensor: Tensor{DType: U8, Shape: dims{2}, Strides: dims{-1}, Data: noise(2)}, cause: "negative"},
		"a byte past":     {tensor: Tensor{DType: I16, Shape: dims{2, 2}, Strides: dims{5, 2}, Data: noise(15)}, cause: "reaches past"},
		"product wraps":   {tensor: Tensor{DType: U8, Shape: dims{5}, Strides: dims{1 << 62}, Data: noise(8)}, cause: "reaches past"},
		"sum wraps":       {tensor: Tensor{DType: U8, Shape: dims{3, 3}, Strides: dims{math.MaxInt64, 1}, Data: noise(8)}, cause: "reaches past"},
	} {
		t.Run(name, func(t *testing.T) {
			c.tensor.Name = "w"
			size, err := c.tensor.Size()
			if c.cause != "" {
				require.ErrorContains(t, err, `tensor "w"`)
				require.ErrorContains(t, err, c.cause)
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.size, size)
		})
	}
}

func TestSizeAndPackDoNotAllocate(t *testing.T) {
	src, dst := noise(24), make([]byte, 24)
	require.Zero(t, testing.AllocsPerRun(10, func() {
		for _, x := range []Tensor{
			{DType: F32, Shape: []int64{2, 3}, Data: src},
			{DType: F32, Shape: []int64{2, 3}, Strides: []int64{1, 2}, Data: src},
		} {
			if _, err := x.Size(); err == nil {
				x.Pack(dst)
			}
		}
	}))
}

// packSlowly is Pack by its definition, an element at a time.
func packSlowly(x Tensor) []byte {
	if len(x.Shape) == 0 {
		return x.Data[:x.DType.Bits()/8]
	}
	out := []byte{}
	for i := int64(0); i < x.Shape[0] && !slices.Contains(x.Shape, 0); i++ {
		data := x.Data[i*x.Strides[0]*int64(x.DType.Bits()/8):]
		out = append(out, packSlowly(Tensor{DType: x.DType, Shape: x.Shape[1:], Strides: x.Strides[1:], Data: data})...)
	}
	return out
}

// drawView draws a sliced, broadcast and permuted view of a dense array.
func drawView(t *rapid.T) Tensor {
	x := Tensor{DType: rapid.SampledFrom([]DType{U8, F16, F32, F64}).Draw(t, "dtype")}
	lengths := []int64{2, 3, 1, 5, 0}
	rank := rapid.IntRange(1, 5).Draw(t, "rank")
	if rank <= 2 {
		lengths = append([]int64{tileRows + 1, tileCols, 2*tileCols + 3}, lengths...)
	}
	var axes [][2]int64
	elements := int64(1)
	for range rank {
		n, step := rapid.SampledFrom(lengths).Draw(t, "n"), rapid.SampledFrom([]int64{1, 1, 1, 2, 0}).Draw(t, "step")
		axes = slices.Insert(axes, 0, [2]int64{n, elements * step})
		elements *= max(n*step, 1)
	}
	for _, axis := range rapid.Permutation(axes).Draw(t, "axes") {
		x.Shape, x.Strides = append(x.Shape, axis[0]), append(x.Strides, axis[1])
	}
	x.Data = noise(int(elements) * x.DType.Bits() / 8)
	return x
}

func TestPackMatchesDefinition(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 5 {
			x := drawView(t)
			want := append(packSlowly(x), "guard"...)
			got := append(bytes.Repeat([]byte{0xAA}, len(want)-len("guard")), "guard"...)
			require.Len(t, packed(t, x), len(want)-len("guard"))
			x.Pack(got)
			require.True(t, bytes.Equal(want, got), "%s%v, strides %v", x.DType, x.Shape, x.Strides)
		}
	})
}

// recorder is a writer that keeps what it is given, and fails once it is full.
type recorder struct {
	room    int
	data    []byte
	longest int
	starts  []*byte
}

var errFull = errors.New("full")

func (r *recorder) Write(p []byte) (int, error) {
	if len(r.data)+len(p) > r.room {
		return 0, errFull
	}
	if len(p) > 0 {
		r.data, r.longest, r.starts = append(r.data, p...), max(r.longest, len(p)), append(r.starts, &p[0])
	}
	return len(p), nil
}

func TestLargeStridedTensorIsWrittenInPieces(t *testing.T) {
	// Each index of the second dimension is itself larger than a piece.
	x := Tensor{DType: F64, Shape: []int64{1, 2, 1025, 513}, Strides: []int64{9, 7, 1, 3}, Data: noise(8 * 3000)}
	want := packed(t, x)
	r := &recorder{room: len(want)}
	require.NoError(t, (&streamer{w: r}).write(&x, int64(len(want))))
	require.True(t, bytes.Equal(want, r.data))
	require.LessOrEqual(t, r.longest, pieceSize)
}

func BenchmarkSize(b *testing.B) {
	x := Tensor{DType: BF16, Shape: []int64{1, 4096}, Data: make([]byte, 8192)}
	for b.Loop() {
		if _, err := x.Size(); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkPackTranspose(b *testing.B) {
	for name, n := range map[string]int64{"4000": 4000, "4096": 4096} {
		for _, dtype := range []DType{F16, F32} {
			b.Run(name+"/"+dtype.String(), func(b *testing.B) {
				x := Tensor{DType: dtype, Shape: []int64{n, n}, Strides: []int64{1, n}, Data: noise(int(n*n) * dtype.Bits() / 8)}
				dst := packed(b, x)
				b.SetBytes(int64(len(dst)))
				for b.Loop() {
					x.Pack(dst)
				}
			})
		}
	}
}
