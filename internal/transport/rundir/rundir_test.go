package rundir

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func mustOpen(t *testing.T, path string) *Dir {
	t.Helper()
	d, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(d.Close)
	require.Equal(t, os.FileMode(0o700), mode(t, d.Path()))
	return d
}

func mode(t *testing.T, path string) os.FileMode {
	info, err := os.Stat(path)
	require.NoError(t, err)
	return info.Mode().Perm()
}

func folder(t *testing.T, mode os.FileMode) string {
	path := t.TempDir()
	require.NoError(t, os.Chmod(path, mode))
	return path
}

// useTemp makes a new folder the temporary directory, and the default.
func useTemp(t *testing.T) string {
	path := t.TempDir()
	t.Setenv("TENSORFERRY_DIR", "")
	t.Setenv("XDG_RUNTIME_DIR", "")
	t.Setenv("TMPDIR", path)
	return path
}

func TestWhereTheDirectoryIs(t *testing.T) {
	base := useTemp(t)
	require.Equal(t, filepath.Join(base, userFolder()), mustOpen(t, "").Path())
	t.Setenv("XDG_RUNTIME_DIR", base)
	require.Equal(t, base+"/tensorferry", mustOpen(t, "").Path())
	t.Setenv("TENSORFERRY_DIR", base+"/set/deep")
	require.Equal(t, base+"/set/deep", mustOpen(t, "").Path())
	require.Equal(t, base+"/given", mustOpen(t, base+"/given").Path())
}

func TestOnlyAnEmptyDirectoryIsMadePrivate(t *testing.T) {
	empty := folder(t, 0o755)
	require.Equal(t, empty, mustOpen(t, empty).Path())
	require.NoError(t, os.WriteFile(empty+"/a.lock", nil, 0o600))
	require.Equal(t, empty, mustOpen(t, empty).Path())

	used := folder(t, 0o755)
	require.NoError(t, os.WriteFile(used+"/other", nil, 0o600))
	require.Equal(t, filepath.Join(used, userFolder()), mustOpen(t, used).Path())
	require.Equal(t, os.FileMode(0o755), mode(t, used))
}

func TestOwnerIsChecked(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make folders that belong to root or to another user")
	}
	volume := folder(t, 0o777)
	require.Equal(t, filepath.Join(volume, userFolder()), mustOpen(t, volume).Path())

	foreign := folder(t, 0o700)
	require.NoError(t, os.Chown(foreign, 12345, 12345))
	_, err := Open(foreign)
	require.ErrorContains(t, err, "belongs to user 12345")
}

func TestSymlinkIsFollowedOnlyIfTheUserChoseIt(t *testing.T) {
	target := folder(t, 0o700)
	link := filepath.Join(useTemp(t), userFolder())
	require.NoError(t, os.Symlink(target, link))
	_, err := Open("")
	require.ErrorContains(t, err, link)
	mustOpen(t, link)
}

func alive() bool { return true }

func TestNameHasOneOwnerAndLeavesNoFiles(t *testing.T) {
	for _, depth := range []string{"short", strings.Repeat("long", 40)} {
		d := mustOpen(t, filepath.Join(t.TempDir(), depth))
		claim, err := d.Claim("a", alive)
		require.NoError(t, err)
		_, err = d.Claim("a", alive)
		require.ErrorContains(t, err, "(pid "+strconv.Itoa(os.Getpid())+")")

		conn, err := d.Dial(t.Context(), "a")
		require.NoError(t, err, "the refused claim must harm nothing")
		conn.Close()
		_, err = d.Dial(t.Context(), "b")
		require.ErrorIs(t, err, wire.Unreachable)
		require.ErrorContains(t, err, "(it has a)")

		claim.Release()
		left, err := os.ReadDir(d.Path())
		require.NoError(t, err)
		require.Empty(t, left)
	}
}

func TestClaimOutwaitsADyingHolderAndClearsItsFiles(t *testing.T) {
	d := mustOpen(t, folder(t, 0o700))
	dying, err := d.Claim("a", alive)
	require.NoError(t, err)
	dying.Listener.SetUnlinkOnClose(false)
	require.NoError(t, dying.Listener.Close())
	_, err = d.Dial(t.Context(), "a")
	require.ErrorIs(t, err, wire.Unreachable)

	claim, err := d.Claim("a", func() bool { return dying.lock.Close() != nil })
	require.NoError(t, err)
	defer claim.Release()
	conn, err := d.Dial(t.Context(), "a")
	require.NoError(t, err)
	conn.Close()
}

func TestGreetingASilentWorkerEndsWithTheContext(t *testing.T) {
	d := mustOpen(t, folder(t, 0o700))
	claim, err := d.Claim("a", alive)
	require.NoError(t, err)
	defer claim.Release()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, _, _, err = Greet[*wire.Welcome](ctx, d, "a", &wire.Hello{}, nil)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
