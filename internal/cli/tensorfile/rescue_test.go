package tensorfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

// savedIn opens the one file of a folder, which the error must name.
func savedIn(t *testing.T, folder string, failure error) *tensor.File {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(folder, "*"))
	require.Len(t, paths, 1)
	require.ErrorContains(t, failure, "the result is saved as "+paths[0])
	file, err := tensor.Open(paths[0])
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func TestAResultThatNoFormatTakesKeepsItsBytesAndMetadata(t *testing.T) {
	folder := t.TempDir()
	out, err := Create(t.Context(), filepath.Join(folder, "out.npz"))
	require.NoError(t, err)
	tensors := []tensor.Tensor{
		{Name: "z", DType: tensor.C128, Shape: []int64{1, 1}, Data: []byte("0123456789abcdef")},
		{Name: "z", DType: tensor.C128, Data: []byte("fedcba9876543210")},
		{Name: "__metadata__", DType: tensor.BF16, Shape: []int64{1}, Data: []byte("xy")},
	}
	metadata := map[string]string{"step": "7"}
	err = out.WriteResult(t.Context(), tensors, metadata)
	require.ErrorContains(t, err, "pairs of F64")
	require.ErrorContains(t, err, "each name that was taken")

	saved := savedIn(t, folder, err)
	require.Equal(t, metadata, saved.Metadata)
	require.ElementsMatch(t, []tensor.Tensor{
		{Name: "z", DType: tensor.F64, Shape: []int64{1, 2}, Data: tensors[0].Data},
		{Name: "z#1", DType: tensor.F64, Shape: []int64{2}, Data: tensors[1].Data},
		{Name: "__metadata__#2", DType: tensor.BF16, Shape: []int64{1}, Data: tensors[2].Data},
	}, saved.Tensors)
	require.Equal(t, []int64{1, 1}, tensors[0].Shape, "the caller's tensors are unchanged")
}

func TestAResultWhoseFoldersHaveGoneIsSavedInTheTemporaryOne(t *testing.T) {
	folder, working, temporary := t.TempDir(), t.TempDir(), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	t.Chdir(working)
	out, err := Create(t.Context(), filepath.Join(folder, "out"))
	require.NoError(t, err)
	require.NoError(t, os.RemoveAll(folder))
	require.NoError(t, os.Remove(working))

	tensors := []tensor.Tensor{{Name: "x", DType: tensor.U8, Shape: []int64{2}, Data: []byte{1, 2}}}
	err = out.WriteResult(t.Context(), tensors, nil)
	require.Equal(t, tensors, savedIn(t, temporary, err).Tensors)
}
