package client

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

func TestRearrangingAFileThatIsCutShortNamesIt(t *testing.T) {
	var content bytes.Buffer
	require.NoError(t, tensor.WriteNPY(&content, tensor.Tensor{DType: tensor.U8, Data: []byte{1}}))
	path := filepath.Join(t.TempDir(), "x.npy")
	require.NoError(t, os.WriteFile(path, content.Bytes(), 0o600))
	file, err := tensor.Open(path)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	require.NoError(t, os.Truncate(path, 0))
	_, err = rowMajor(file.Tensors[0])
	require.ErrorContains(t, err, path+" was cut short")
}
