package cpu

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
)

func TestStridedCopies(t *testing.T) {
	var d Device
	defer func() { require.NoError(t, d.Close()) }()
	ptr, err := d.Alloc(15)
	require.NoError(t, err)
	transpose, err := cuda.NewPattern(2, []int64{3, 2}, []int64{1, 4})
	require.NoError(t, err)

	require.NoError(t, d.ToDevice([]cuda.Copy{{Host: []byte("AaBbCcDdEeFf"), Device: ptr + 1, Pattern: transpose}}))
	whole, back := make([]byte, 15), make([]byte, 12)
	require.NoError(t, d.ToHost([]cuda.Copy{{Host: whole, Device: ptr}, {Host: back, Device: ptr + 1, Pattern: transpose}}))
	require.Equal(t, "\x00AaCcEe\x00\x00BbDdFf", string(whole))
	require.Equal(t, "AaBbCcDdEeFf", string(back))

	require.ErrorContains(t, d.ToHost([]cuda.Copy{{Host: back, Device: ptr + 2, Pattern: transpose}}), "not within one allocation")
	require.ErrorContains(t, d.ToHost([]cuda.Copy{{Host: whole, Device: ptr, Pattern: transpose}}), "has 12 bytes, not 15")
}

func TestNoIPC(t *testing.T) {
	var d Device
	_, _, err := d.Import(cuda.Handle{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = d.ImportEvent(cuda.Handle{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
}
