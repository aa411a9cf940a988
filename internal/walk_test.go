package internal_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheWalkNamesFunctionsThatAreInItsFiles(t *testing.T) {
	page, err := os.ReadFile("../docs/internals/life-of-a-pass.md")
	require.NoError(t, err)
	steps := regexp.MustCompile("\\[([\\w/.]+)\\]\\([^)]+\\) \\| `(?:(\\w+)\\.)?(\\w+)`")
	for _, step := range steps.FindAllStringSubmatch(string(page), -1) {
		source, err := os.ReadFile(filepath.Join("..", step[1]))
		require.NoError(t, err)
		declaration := `(?m)^(func |PyObject \*)` + step[3] + `\(`
		if step[2] != "" {
			declaration = `(?m)^func \(\w+ \*?` + step[2] + `\) ` + step[3] + `\(`
		}
		assert.True(t, regexp.MustCompile(declaration).Match(source), "%s is not there", step[0])
	}

	way, _, _ := strings.Cut(string(page), "## Other ways")
	files := make(map[string]bool)
	for _, step := range steps.FindAllStringSubmatch(way, -1) {
		files[step[1]] = true
	}
	assert.Contains(t, way, "through 15 files")
	assert.Len(t, files, 15)
}
