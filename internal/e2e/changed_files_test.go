package e2e

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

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
