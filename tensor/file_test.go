package tensor

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func tempFile(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func mustOpen(t *testing.T, path string) *File {
	f, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	return f
}

func isMapped(t *testing.T, path string) bool {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return strings.Contains(string(maps), path)
}

// vectorFile is a safetensors file of the given length with one vector of bytes.
func vectorFile(length int) (file, data string) {
	data = string(noise(length - 108))
	return safetensorsFile(fmt.Sprintf("%-100s", "{"+u8Entry("v", 0, int64(len(data)))+"}"), data), data
}

func TestRegularFileIsMappedUntilClose(t *testing.T) {
	file, data := vectorFile(1000)
	path := tempFile(t, "misnamed.npy", file)
	f := mustOpen(t, path)
	require.True(t, isMapped(t, path))
	require.Equal(t, data, string(f.Tensors[0].Data))

	require.NoError(t, f.Close())
	require.False(t, isMapped(t, path))
	require.Equal(t, []Tensor{{Name: "v", DType: U8, Shape: []int64{int64(len(data))}}}, f.Tensors)
}

func TestNPYTensorIsNamedAfterItsFile(t *testing.T) {
	for base, want := range map[string]string{
		"k.cache.npy": "k.cache", "plain": "plain", "a\xffb.npy": "a_b", ".npy": "tensor", "__metadata__.npy": "tensor",
	} {
		f := mustOpen(t, tempFile(t, base, npyFile(1, goodDicts[0], "ab")))
		assert.Equal(t, want, f.Tensors[0].Name)
	}
}

func TestOpenPipe(t *testing.T) {
	file, data := vectorFile(1 << 20)
	path := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, unix.Mkfifo(path, 0o600))
	written := make(chan error, 1)
	go func() { written <- os.WriteFile(path, []byte(file), 0) }()
	f := mustOpen(t, path)
	require.NoError(t, <-written)
	require.True(t, data == string(f.Tensors[0].Data))
}

func TestOpenStdinFromWhereItStands(t *testing.T) {
	for _, skipped := range []string{"", "already read"} {
		stdin, err := os.Open(tempFile(t, "in", skipped+npyFile(1, goodDicts[0], "ab")))
		require.NoError(t, err)
		_, err = stdin.Seek(int64(len(skipped)), io.SeekStart)
		require.NoError(t, err)

		os.Stdin, stdin = stdin, os.Stdin
		f, err := Open("-")
		os.Stdin, stdin = stdin, os.Stdin
		require.NoError(t, err)
		require.Equal(t, []Tensor{{Name: "stdin", DType: U8, Shape: []int64{1, 2}, Data: []byte("ab")}}, f.Tensors)
		require.NoError(t, f.Close())
		require.NoError(t, stdin.Close(), "Open leaves standard input open")
	}
}

func TestStreamIsReadOnlyAsFarAsNeeded(t *testing.T) {
	tail := strings.Repeat("\x00", 1<<16)
	for _, length := range []int{sniffLen - 1, sniffLen, sniffLen + 1, sniffLen + 2, 5000} {
		file, data := vectorFile(length)
		f, err := loadStream(iotest.HalfReader(strings.NewReader(file)), "")
		require.NoError(t, err)
		require.Equal(t, data, string(f.Tensors[0].Data))
		require.NoError(t, f.Close())

		src := strings.NewReader(file + tail)
		_, err = loadStream(src, "")
		require.ErrorContains(t, err, "trailing bytes")
		require.GreaterOrEqual(t, src.Len(), len(tail)-2)

		_, err = loadStream(io.MultiReader(strings.NewReader(file), iotest.ErrReader(errFull)), "")
		require.ErrorIs(t, err, errFull)
	}
	src := strings.NewReader(tail)
	_, err := loadStream(src, "")
	require.ErrorContains(t, err, "not a safetensors, npy or npz file")
	require.NotZero(t, src.Len())
	require.False(t, isMapped(t, "tensor-stream"))
}

func TestEveryPrefixIsTruncated(t *testing.T) {
	for _, file := range []string{untidySafetensors, npyFile(1, goodDicts[0], "ab"), npyFile(2, goodDicts[0], "ab")} {
		for n := 1; n < len(file); n++ {
			_, err := parse([]byte(file[:n]), "x")
			require.ErrorContains(t, err, "truncated")
			require.ErrorContains(t, err, fmt.Sprintf("found %d", n))
		}
	}
}

func TestOpenNamesTheCause(t *testing.T) {
	whole, _ := vectorFile(2000)
	for _, c := range []struct{ content, cause string }{
		{"", "the file is empty"},
		{whole[:1500], "truncated: expected 2000 bytes to the end of its tensor data, found 1500"},
		{whole[:50], "truncated: expected 108 bytes to the end of its header, found 50"},
		{whole + "\n", "trailing bytes after its tensor data, which ends at byte 2000"},
		{safetensorsFile("{"+u8Entry("a", 0, 1<<50)+"}", whole), "truncated"},
		{"\xff\xff\xff\xff\xff\xff\xff\xff{}", "header length 18446744073709551615 is above the limit"},
		{"\x93NUMPY\x02\x00\xff\xff\xff\xff{}", "header length 4294967295 is above the limit"},
		{"\x93NUMPY\x04\x00", "npy version 4.0"},
		{"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"},
		{"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00}\x94.", "pickle"},
		{"\x80\x02}q\x00.", "pickle"},
		{"PK\x03\x04\x00\x00\x08\x08\x00\x00\x00\x00", "zip archive"},
		{"GGUF\x03\x00\x00\x00{\x00\x00\x00", "GGUF"},
		{"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"},
		{"\n<!DOCTYPE html>\n<title>Sign in</title>", "HTML"},
		{`{"error":"Entry not found"}`, "text that starts"},
		{`{"data":{}}`, "text that starts"},
		{"x" + strings.Repeat("é", sniffLen), "text that starts"},
		{"\x7fELF\x02\x01\x01\x00\x00\x00", "starts with 7f 45 4c 46"},
	} {
		path := tempFile(t, "model.safetensors", c.content)
		_, err := Open(path)
		assert.ErrorContains(t, err, c.cause)
		assert.ErrorContains(t, err, path)
		assert.False(t, isMapped(t, path))

		_, err = loadStream(strings.NewReader(c.content), "")
		assert.ErrorContains(t, err, c.cause)
	}

	_, err := Open(t.TempDir())
	assert.ErrorContains(t, err, "is a directory")
	_, err = Open(filepath.Join(t.TempDir(), "absent"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
}
