package tensor

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// samplesDir has files that other projects wrote. It is optional, and not part
// of the repository.
const samplesDir = "../../shared/samples"

func openSample(t *testing.T, name string) *File {
	if _, err := os.Stat(samplesDir); err != nil {
		t.Skipf("no sample files: %v", err)
	}
	return mustOpen(t, filepath.Join(samplesDir, name))
}

func littleEndian(t *testing.T, values any) []byte {
	b, err := binary.Append(nil, binary.LittleEndian, values)
	require.NoError(t, err)
	return b
}

func TestSampleContents(t *testing.T) {
	for _, c := range []struct {
		file, name string
		dtype      DType
		shape      []int64
		values     any
	}{
		{"raven_bf16_bits.safetensors", "bf16_tensor", BF16, []int64{5}, []uint16{0, 1, 0x3F80, 0x7F80, 0x7FC1}},
		{"raven_f16_bits.safetensors", "f16_tensor", F16, []int64{5}, []uint16{0, 1, 0x3C00, 0x7C00, 0x7E01}},
		{"burn_multi_layer.safetensors", "norm1.num_batches_tracked", I64, nil, int64(1)},
		{"burn_multi_layer.safetensors", "norm1.weight", F32, []int64{4}, []float32{1, 1, 1, 1}},
		{"burn_multi_layer.safetensors", "norm1.bias", F32, []int64{4}, []float32{0, 0, 0, 0}},
		{"candle_arange10.npy", "candle_arange10", I64, []int64{10}, []int64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}},
		{"npyio_float32_2x3_corder.npy", "npyio_float32_2x3_corder", F32, []int64{2, 3}, []float32{0, 1, 2, 3, 4, 5}},
		{"numpy/npyz_compressed.npz", "ints", I64, []int64{4}, []int64{1, 2, 3, 4}},
		{"numpy/npyz_compressed.npz", "floats", F64, []int64{2, 1}, []float64{1, 2}},
		{"numpy/npyio_float64_forder.npz", "arr0", F64, []int64{2, 3}, []float64{0, 2, 4, 1, 3, 5}},
		{"numpy/gonpy_complex128.npy", "gonpy_complex128", C128, []int64{4, 2}, []complex128{0, 1, 2, 3, 4, 5, 6, 7}},
		{"npyio_float64_2x3_forder.npy", "npyio_float64_2x3_forder", F64, []int64{2, 3}, []float64{0, 2, 4, 1, 3, 5}},
	} {
		var got Tensor
		for _, x := range openSample(t, c.file).Tensors {
			if x.Name == c.name {
				got = Tensor{DType: x.DType, Shape: x.Shape, Data: packed(t, x)}
			}
		}
		assert.Equal(t, Tensor{DType: c.dtype, Shape: c.shape, Data: littleEndian(t, c.values)}, got, c.name)
	}

	var values [4]float64
	_, err := binary.Decode(openSample(t, "npyio_nans_inf.npy").Tensors[0].Data, binary.LittleEndian, &values)
	require.NoError(t, err)
	assert.True(t, math.IsNaN(values[0]))
	assert.Equal(t, []float64{math.Inf(-1), 0, math.Inf(1)}, values[1:])
}

func TestSampleOfRanges(t *testing.T) {
	f := openSample(t, "flux_arange.safetensors")
	require.Len(t, f.Tensors, 27)
	shapes := map[string][]int64{"3": {3}, "35": {3, 5}, "357": {3, 5, 7}}
	for _, x := range f.Tensors {
		_, suffix, _ := strings.Cut(x.Name, "_")
		require.Equal(t, shapes[suffix], x.Shape, x.Name)
		width := x.DType.Bits() / 8
		var want []byte
		for i := range len(x.Data) / width {
			bits := uint64(i)
			switch single := uint64(math.Float32bits(float32(i))); {
			case x.DType == Bool:
				bits %= 2
			case x.DType == F64:
				bits = math.Float64bits(float64(i))
			case x.DType == F32:
				bits = single
			case x.DType == BF16:
				bits = single >> 16
			case x.DType == F16 && i > 0:
				bits = single>>13 - (127-15)<<10
			}
			want = append(want, littleEndian(t, bits)[:width]...)
		}
		assert.Equal(t, want, x.Data, x.Name)
	}
}

func TestSamplesAreRewrittenByteForByte(t *testing.T) {
	for _, name := range []string{
		"flux_arange.safetensors", "burn_multi_layer.safetensors",
		"raven_bf16_bits.safetensors", "raven_f16_bits.safetensors", "candle_arange10.npy",
	} {
		f := openSample(t, name)
		var out bytes.Buffer
		if filepath.Ext(name) == ".npy" {
			require.NoError(t, WriteNPY(&out, f.Tensors[0]))
		} else {
			require.NoError(t, WriteSafetensors(&out, f.Tensors, f.Metadata))
		}
		assert.True(t, bytes.Equal(f.mapping.Bytes, out.Bytes()), name)
	}
}
