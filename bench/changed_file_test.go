package bench

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAWorkloadsFileThatIsCutShortIsNamed(t *testing.T) {
	path := fileOf(t, 1<<16)
	w := mustParse(t, path, 1<<20)
	require.NoError(t, os.Truncate(path, 0))
	p := sources{host: make([]byte, 1<<21)}
	require.ErrorContains(t, p.load(w), path+" was cut short")
}
