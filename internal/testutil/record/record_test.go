package record

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBreaksAreToldFromAdditions(t *testing.T) {
	f := File{Extends: func(before, now string) bool { return strings.HasPrefix(now, before) }}
	require.Empty(t, f.compare([]string{"a: 1", "b"}, []string{"b", "a: 1"}))
	require.Equal(t, "Additions, which break nobody:\n  added    b\n", f.compare([]string{"a"}, []string{"a", "b"}))
	require.Equal(t, `BREAKS, for those who rely on the record:
  removed  a: 1
  changed  b: 2
       to  b: 3
Additions, which break nobody:
  extended c: 4
        to c: 4 5
  added    d
`, f.compare([]string{"a: 1", "b: 2", "c: 4"}, []string{"b: 3", "c: 4 5", "d"}))
	require.Contains(t, f.compare([]string{"a: 2"}, []string{"a: 1", "a: 2"}), "Two lines have one name")
}

type spy struct {
	testing.TB
	failure string
}

func (s *spy) Errorf(format string, args ...any) { s.failure = fmt.Sprintf(format, args...) }

func TestOnlyAnUpdateWritesTheFile(t *testing.T) {
	f := File{Path: filepath.Join(t.TempDir(), "api.txt")}
	t.Setenv("UPDATE_RECORDS", "1")
	f.Check(t, []string{"a", "b"})

	t.Setenv("UPDATE_RECORDS", "")
	f.Check(t, []string{"a", "b"})
	s := &spy{TB: t}
	f.Check(s, []string{"a"})
	require.Contains(t, s.failure, "removed  b")
	content, err := os.ReadFile(f.Path)
	require.NoError(t, err)
	require.Equal(t, "a\nb\n", string(content))
}
