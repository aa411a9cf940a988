package e2e

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestAFileCutShortDuringPutIsAnErrorThatNamesIt(t *testing.T) {
	const fortran = "{'descr': '|u1', 'fortran_order': True, 'shape': (2048, 2048), }"
	whole := numberedFile(t, 1, 4*mib)
	for name, c := range map[string]struct {
		flags string
		file  []byte
		keep  int
	}{
		"in half":              {"--to a/inbox", whole, 2 * mib},
		"within its last page": {"--to a/inbox", whole, len(whole) - 1},
		"in Fortran order":     {"--to a/inbox", npy(fortran, noise()[:4*mib]...), kib},
		"after it is hashed":   {"--cache", whole, 0},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			a := h.worker("a")
			most := tensor.Tensor{Name: "x", DType: tensor.U8, Shape: []int64{7 * mib}}
			room, err := a.dial("hog").Reserve(soon(t), most)
			require.NoError(t, err)
			h.write("model.data", c.file)
			put := h.start("put model.data --worker a " + c.flags)
			a.awaitWaitingSends(1)
			require.NoError(t, os.Truncate(h.path("model.data"), int64(c.keep)))
			room.Abort()
			put.exits(1).complains("model.data", "cut short")
			awaitEmpty(a)
			require.Zero(t, a.status().PassesStaged)
		})
	}
}

func TestEveryCallThatReadsAChangedFileNamesIt(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c, path := a.dial("client"), h.path("model.data")
	for cause, change := range map[string]func(size int){
		"cut short": func(int) { require.NoError(t, os.Truncate(path, 0)) },
		"changed":   func(size int) { h.write("model.data", numberedFile(t, 2, size)) },
	} {
		for _, size := range []int{64, 2 * mib} {
			h.write("model.data", numberedFile(t, 1, size))
			require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
			file, err := tensor.Open(path)
			require.NoError(t, err)
			change(size)

			_, hashing := c.PutWeights(soon(t), file)
			sending := c.Send(soon(t), client.Message{To: []string{"a/inbox"}, Tensors: file.Tensors})
			require.ErrorIs(t, hashing, client.ErrInvalid)
			require.ErrorIs(t, sending, client.ErrInvalid)
			_, submitting := c.SubmitJob(soon(t), client.Job{Channel: "work", Tensors: file.Tensors})
			writing := tensor.WriteSafetensors(io.Discard, file.Tensors, nil)
			writingNPY := tensor.WriteNPY(io.Discard, file.Tensors[0])
			for _, err := range []error{hashing, sending, submitting, writing, writingNPY} {
				require.ErrorContains(t, err, path)
				require.ErrorContains(t, err, cause)
			}
			require.NoError(t, file.Close())

			send(t, c, message("a/inbox", 3, size))
			consume(t, c, "inbox", 3)
		}
	}
	awaitEmpty(a)
}
