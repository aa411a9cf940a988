package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

func safetensors(t *testing.T, metadata map[string]string, tensors ...tensor.Tensor) []byte {
	t.Helper()
	var file bytes.Buffer
	require.NoError(t, tensor.WriteSafetensors(&file, tensors, metadata))
	return file.Bytes()
}

// numberedFile returns the safetensors form of a message.
func numberedFile(t *testing.T, number int, sizes ...int) []byte {
	t.Helper()
	m := message("", number, sizes...)
	return safetensors(t, m.Metadata, m.Tensors...)
}

func npy(header string, data ...byte) []byte {
	header += strings.Repeat(" ", 63-(10+len(header))%64) + "\n"
	return append(append([]byte{0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, byte(len(header)), 0}, header...), data...)
}

// contents returns what a file holds, in a form that is the same for all files
// with the same names, dtypes, shapes, bytes and metadata.
func contents(t *testing.T, path string) []byte {
	t.Helper()
	file, err := tensor.Open(path)
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	return safetensors(t, file.Metadata, file.Tensors...)
}

// putAndGet takes a file through two workers, and checks that only the first ever
// has its bytes.
func putAndGet(a, b *worker, in, out string) {
	const slow = 10 * time.Minute
	a.t.Helper()
	a.host.start("put --worker a --to b/inbox --timeout 0", in).exitsWithin(slow, 0)
	b.awaitChannel("inbox", 1, 0)
	queued := b.status()
	assert.Zero(a.t, queued.Arena.UsedBytes)
	assert.GreaterOrEqual(a.t, a.status().Arena.UsedBytes, queued.Channels[0].Bytes)
	a.host.start("get --worker b --channel inbox -o", out).exitsWithin(slow, 0)
	awaitEmpty(a, b)
	assert.Zero(a.t, b.status().BytesStaged)
}

func TestSamplesSurviveTheRoundTrip(t *testing.T) {
	samples, _ := filepath.Glob(filepath.Join(moduleRoot, "../shared/samples/*.[ns]*"))
	if len(samples) == 0 {
		t.Skip("there are no sample files beside the repository")
	}
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	for _, sample := range samples {
		sample, err := filepath.Abs(sample)
		require.NoError(t, err)
		putAndGet(a, b, sample, "out.safetensors")
		assert.Equal(t, contents(t, sample), h.read("out.safetensors"), sample)
		if name := filepath.Base(sample); filepath.Ext(name) == ".npy" {
			putAndGet(a, b, sample, name)
			assert.Equal(t, contents(t, sample), contents(t, h.path(name)), sample)
		}
	}
}

func TestGeneratedFilesSurviveTheRoundTrip(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	var every, many []tensor.Tensor
	for dtype := tensor.Bool; dtype <= tensor.F4; dtype++ {
		for _, shape := range [][]int64{{}, {0}, {3, 0, 2}, {4}, {3, 4, 5}} {
			if size, err := tensor.ByteSize(dtype, shape); err == nil {
				name := fmt.Sprint(dtype, shape)
				every = append(every, tensor.Tensor{Name: name, DType: dtype, Shape: shape, Data: pattern(1, name, int(size))})
			}
		}
	}
	for i := range 3000 {
		many = append(many, tensor.Tensor{Name: fmt.Sprint("layer.", i, ".ünï \"q\""), DType: tensor.U8, Shape: []int64{int64(i % 70)}, Data: pattern(i, "t", i%70)})
	}
	for name, file := range map[string][]byte{
		"every dtype":        safetensors(t, nil, every...),
		"many tensors":       safetensors(t, nil, many...),
		"no tensors":         safetensors(t, nil),
		"only metadata":      safetensors(t, map[string]string{"": "", "format": "pt", "naïve\n": "\"\x00\\ ☃"}),
		"only empty":         numberedFile(t, 1, 0, 0),
		"a whole arena":      numberedFile(t, 2, 8*mib),
		"named like one.npy": numberedFile(t, 3, 5),
	} {
		h.write(name, file)
		putAndGet(a, b, name, "out put.safetensors")
		assert.True(t, bytes.Equal(file, h.read("out put.safetensors")), name)
	}
}

func TestNPYArrivesInRowMajorOrder(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	want := tensor.Tensor{Name: "m", DType: tensor.U8, Shape: []int64{2, 3}, Data: []byte{1, 2, 3, 4, 5, 6}}
	for _, file := range [][]byte{
		npy("{'descr': '|u1', 'fortran_order': False, 'shape': (2, 3), }", 1, 2, 3, 4, 5, 6),
		npy("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3), }", 1, 4, 2, 5, 3, 6),
	} {
		h.write("m.npy", file)
		putAndGet(a, b, "m.npy", "out.safetensors")
		assert.Equal(t, safetensors(t, nil, want), h.read("out.safetensors"))
		putAndGet(a, b, "m.npy", "out.NPY")
		assert.Contains(t, string(h.read("out.NPY")), "'fortran_order': False")
		assert.True(t, bytes.HasSuffix(h.read("out.NPY"), want.Data))
	}
}

func TestPipesCarryTheFileAndNothingElse(t *testing.T) {
	h := newHost(t)
	a, file := h.worker("a"), numberedFile(t, 1, mib, 3)
	for _, names := range [][2]string{{"-", "-"}, {"/dev/stdin", "/dev/stdout"}} {
		put := h.command("put --worker a --to a/inbox", names[0])
		put.Stdin = bytes.NewReader(file)
		launch(t, put).exits(0)
		assert.True(t, string(file) == h.run("get --worker a --channel inbox -o", names[1]), "the output to %s", names[1])
	}
	awaitEmpty(a)
}

func TestCommandsWaitForWorkersThatStartWithThem(t *testing.T) {
	h := newSerialHost(t) // the commands wait only briefly, so it must not be crowded
	h.write("in", numberedFile(t, 1, 100))
	put := h.start("put in --worker a --to b/inbox")
	get := h.start("get --worker b --channel inbox -o out")
	a, b := h.startWorker("a"), h.startWorker("b")
	put.exits(0)
	get.exits(0)
	assert.Equal(t, h.read("in"), h.read("out"))
	awaitEmpty(a, b)
}

// comparer is a writer that fails unless it is given what its reader has.
type comparer struct {
	with   io.Reader
	buffer []byte
}

func (c *comparer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n, err := c.with.Read(c.buffer[:min(len(rest), len(c.buffer))])
		if err != nil || !bytes.Equal(c.buffer[:n], rest[:n]) {
			return 0, errors.Join(errors.New("the bytes differ"), err)
		}
		rest = rest[n:]
	}
	return len(p), nil
}

func TestTwoGibibytesSurviveTheRoundTrip(t *testing.T) {
	if !*thorough {
		t.Skip("it writes 4 GiB of files, so it needs -thorough")
	}
	h := newHost(t)
	var err error
	h.binary, err = plainBinary()
	require.NoError(t, err)
	var sizes []int
	for left := 2 << 30; left > 0; left -= sizes[len(sizes)-1] {
		sizes = append(sizes, min(left, 1+len(sizes)*1_000_003%(9*mib)))
	}
	m := message("", 1, sizes...)
	in, err := os.Create(h.path("model.safetensors"))
	require.NoError(t, err)
	require.NoError(t, errors.Join(tensor.WriteSafetensors(in, m.Tensors, m.Metadata), in.Close()))

	a, b := h.worker("a", "--arena", "4GiB"), h.worker("b")
	putAndGet(a, b, "model.safetensors", "out.safetensors")
	assert.EqualValues(t, 2<<30, a.status().BytesStaged)

	out, err := os.Open(h.path("out.safetensors"))
	require.NoError(t, err)
	defer func() { _ = out.Close() }()
	require.NoError(t, tensor.WriteSafetensors(&comparer{out, make([]byte, mib)}, m.Tensors, m.Metadata))
	_, err = out.Read(make([]byte, 1))
	assert.Equal(t, io.EOF, err)
}
