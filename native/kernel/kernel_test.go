package kernel

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestIndexingFollowsTheFormula(t *testing.T) {
	program := filepath.Join(t.TempDir(), "check")
	out, err := exec.Command("cc", "-O1", "-o", program, "testdata/check.c").CombinedOutput()
	require.NoError(t, err, "%s", out)
	out, err = exec.Command(program).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestPTXIsCurrent(t *testing.T) {
	source, err := os.ReadFile("kernel.cu")
	require.NoError(t, err)
	stamp, _, _ := strings.Cut(PTX, "\n")
	require.Contains(t, stamp, fmt.Sprintf("%x", sha256.Sum256(append(source, Indexing...))), "run scripts/build-kernel.sh")
}
