package atomicfile

import (
	"io"
	"io/fs"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func begin(t *testing.T, path string) *File {
	t.Helper()
	f, err := Create(path)
	require.NoError(t, err)
	t.Cleanup(f.Discard)
	_, err = f.WriteString("new")
	require.NoError(t, err)
	return f
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func names(t *testing.T) []string {
	t.Helper()
	names, err := fs.Glob(os.DirFS("."), "*")
	require.NoError(t, err)
	return names
}

func TestAFileAppearsOnlyAtCommit(t *testing.T) {
	t.Chdir(t.TempDir())
	f := begin(t, "out")
	assert.NoFileExists(t, "out")
	require.NoError(t, f.Commit())
	f.Discard()
	assert.Equal(t, "new", read(t, "out"))
	assert.Equal(t, []string{"out"}, names(t))
}

func TestAnOldFileStaysUntilCommitAndPassesOnItsPermissions(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("out", []byte("old"), 0o600))
	begin(t, "out").Discard()
	assert.Equal(t, "old", read(t, "out"))
	assert.Equal(t, []string{"out"}, names(t))

	require.NoError(t, begin(t, "out").Commit())
	assert.Equal(t, "new", read(t, "out"))
	info, err := os.Stat("out")
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())
}

func TestAFailedCommitLeavesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	f := begin(t, "out")
	require.NoError(t, os.Mkdir("out", 0o700))
	require.Error(t, f.Commit())
	f.Discard()
	assert.Equal(t, []string{"out"}, names(t))
}

func TestSymbolicLinksAreFollowed(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.MkdirAll("deep/er", 0o700))
	require.NoError(t, os.Symlink("deep/er", "shortcut"))
	require.NoError(t, os.Symlink("../target", "deep/er/link"))
	require.NoError(t, os.Symlink("shortcut/link", "out"))
	for range 2 { // before the target exists, and after
		require.NoError(t, begin(t, "out").Commit())
		assert.Equal(t, "new", read(t, "deep/target"))
		_, err := os.Readlink("out")
		assert.NoError(t, err)
	}

	require.NoError(t, os.Symlink("loop", "loop"))
	_, err := Create("loop")
	assert.ErrorIs(t, err, syscall.ELOOP)
}

func TestAPipeIsWrittenDirectly(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, syscall.Mkfifo("pipe", 0o600))
	pipe, err := os.OpenFile("pipe", os.O_RDONLY|syscall.O_NONBLOCK, 0)
	require.NoError(t, err)
	defer func() { _ = pipe.Close() }()
	require.NoError(t, begin(t, "pipe").Commit())
	content, err := io.ReadAll(pipe)
	require.NoError(t, err)
	assert.Equal(t, "new", string(content))
}

func TestCreateFailsEarly(t *testing.T) {
	t.Chdir(t.TempDir())
	_, err := Create("nowhere/out")
	assert.EqualError(t, err, "create nowhere/out: no such file or directory")
	_, err = Create(".")
	assert.ErrorIs(t, err, syscall.EISDIR)
}
