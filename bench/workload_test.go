package bench

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func parse(t *testing.T, name string, span int) (*workload, error) {
	return parseWorkload(name, span, func(close func() error) { t.Cleanup(func() { _ = close() }) })
}

func mustParse(t *testing.T, name string, span int) *workload {
	w, err := parse(t, name, span)
	require.NoError(t, err)
	return w
}

// fileOf returns the path of a safetensors file with tensors of these sizes.
func fileOf(t *testing.T, sizes ...int) string {
	var tensors []tensor.Tensor
	for i, size := range sizes {
		tensors = append(tensors, tensor.Tensor{Name: strconv.Itoa(i), DType: tensor.U8, Shape: []int64{int64(size)}, Data: make([]byte, size)})
	}
	var content bytes.Buffer
	require.NoError(t, tensor.WriteSafetensors(&content, tensors, nil))
	path := filepath.Join(t.TempDir(), "model.safetensors")
	require.NoError(t, os.WriteFile(path, content.Bytes(), 0o644))
	return path
}

func TestWorkloadsAreParsed(t *testing.T) {
	type shape struct {
		count, bytes int
		dtype        tensor.DType
		layout       arrangement
	}
	for name, want := range map[string]shape{
		"decode":             {256, 2 << 20, tensor.U8, scattered},
		"rows":               {256, 2 << 20, tensor.U8, rows},
		"kv":                 {32, 32 << 20, tensor.U8, scattered},
		"large":              {1, 64 << 20, tensor.U8, scattered},
		"token":              {1, 8, tensor.U8, scattered},
		"3x1.5KiB":           {3, 4608, tensor.U8, scattered},
		"32xBF16[4096,64]":   {32, 16 << 20, tensor.BF16, scattered},
		"rows:2xf32[3, 5]":   {2, 120, tensor.F32, rows},
		"2xF32[]":            {2, 8, tensor.F32, scattered},
		fileOf(t, 5, 0, 100): {3, 105, tensor.U8, inOrder},
	} {
		w := mustParse(t, name, rotation)
		require.Equal(t, want, shape{len(w.tensors), w.bytes, w.tensors[0].DType, w.layout}, name)
	}
	for _, name := range sweepNames() {
		require.LessOrEqual(t, mustParse(t, name, rotation).bytes, 64<<20)
	}
}

func TestBadWorkloadsAreNamed(t *testing.T) {
	for name, cause := range map[string]string{
		"":                            "neither a file",
		"decoed":                      "decode, rows",
		"-1x8":                        "neither a file",
		"2xF32[-1]":                   "neither a file",
		"0x8":                         "no bytes",
		"4x0":                         "no bytes",
		"2xF32[3,0]":                  "no bytes",
		fileOf(t, 0):                  "no bytes",
		"2x8furlongs":                 "8furlongs",
		"2xF33[4]":                    "F33",
		"99999999999999999999x8":      "at most",
		"2048x1GiB":                   "larger than",
		"1xF32[99999999999999999999]": "",
	} {
		_, err := parse(t, name, rotation)
		require.ErrorIs(t, err, client.ErrInvalid, name)
		require.ErrorContains(t, err, strconv.Quote(name))
		require.ErrorContains(t, err, cause)
	}
	path := fileOf(t, 100)
	require.NoError(t, os.Truncate(path, 20))
	_, err := parse(t, path, rotation)
	require.ErrorContains(t, err, path)
}

func TestSourcesAreDisjointAndOutgrowCaches(t *testing.T) {
	names := slices.Concat(standardNames, sweepNames(), []string{"7x100001", "rows:7x100001", "1x300MiB", fileOf(t, 70_001, 3, 4096)})
	for _, name := range names {
		w := mustParse(t, name, rotation)
		var sources [][2]int
		for pass := range w.passes() {
			for i, at := range w.offsets(pass) {
				sources = append(sources, [2]int{at, at + w.sizes[i]})
			}
		}
		slices.SortFunc(sources, func(a, b [2]int) int { return cmp.Compare(a[0], b[0]) })
		end, total := 0, 0
		for _, s := range sources {
			if s[0] < end {
				t.Fatalf("%s: sources overlap at %d", name, s[0])
			}
			end, total = s[1], total+s[1]-s[0]
		}
		sourceBytes, _ := needsOf([]*workload{w})
		require.LessOrEqual(t, end, sourceBytes, name)
		if name != "token" { // a rotation of passes so small would take too many
			require.GreaterOrEqual(t, total, 256<<20, name)
		}
	}
}
