package e2e

import (
	"archive/zip"
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

// npz returns a compressed archive of one npy file.
func npz(t *testing.T, name string, file []byte) []byte {
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	member, err := archive.Create(name + ".npy")
	require.NoError(t, err)
	_, err = member.Write(file)
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	return out.Bytes()
}

func (h *host) requireZip(name string) {
	_, err := zip.NewReader(bytes.NewReader(h.read(name)), int64(len(h.read(name))))
	require.NoError(h.t, err, name)
}

func TestAJobTakesAndGivesNPZ(t *testing.T) {
	h := newHost(t)
	h.worker("a").jobRunner("work 1")
	data := noise()[:32]
	h.write("in.npz", npz(t, "z", npy("{'descr': '<c16', 'fortran_order': False, 'shape': (2,), }", data...)))
	h.run("job submit in.npz --worker a --channel work -o out.npz")
	h.requireZip("out.npz")
	got := h.readTensors("out.npz")
	require.Equal(t, "C128", got[0].DType.String())
	require.Equal(t, inverted([]tensor.Tensor{{Name: "z", DType: got[0].DType, Shape: []int64{2}, Data: data}}), got)
}

func TestAGraphTakesAndGivesNPZ(t *testing.T) {
	h := newHost(t)
	h.writeGraph()
	six := npy("{'descr': '>i8', 'fortran_order': False, 'shape': (1,), }", 0, 0, 0, 0, 0, 0, 0, 6)
	h.write("in.npz", npz(t, "x", six))
	h.run("graph run graph.yaml --input in.npz -o out.npz")
	h.requireZip("out.npz")
	h.requireCounted("out.npz")
}

func TestAnOutputNamedForAnotherFormatIsRefusedBeforeAnyWork(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	h.writeGraph()
	hash := a.putWeights(numberedFile(t, 1, 8))
	h.write("in", numberedFile(t, 1, 8))
	h.run("put in --worker a --to a/inbox")
	before := list(t, h.folder)
	for _, line := range []string{
		"get --worker a --channel inbox -o out.pt",
		"get --worker a --channel inbox -o out.PTH",
		"get --worker a --cache " + hash + " -o out.pt",
		"get --worker a --cache " + hash + " -o out.npz",
		"job submit in --worker a --channel inbox -o out.pt",
		"graph submit counting --input in -o out.pt",
		"graph run graph.yaml --input in -o out.pt",
	} {
		h.start(line).exits(2).complains("out.", ".safetensors")
	}
	require.Equal(t, before, list(t, h.folder))
	a.awaitChannel("inbox", 1, 0)
}

func TestAnArchiveLargerThanTheArenaIsNotUnpacked(t *testing.T) {
	h := newHost(t)
	h.worker("a")
	header := fmt.Sprintf("{'descr': '|u1', 'fortran_order': False, 'shape': (%d,), }", 20*mib)
	file := npz(t, "zeros", npy(header, make([]byte, 20*mib)...))
	file[len(file)/2] ^= 0xFF // only unpacking would find this
	h.write("in.npz", file)
	for _, line := range []string{"put in.npz --to a/x", "job submit in.npz --channel x"} {
		h.start(line+" --worker a").exits(1).complains("in.npz", "raise --arena")
	}
}
