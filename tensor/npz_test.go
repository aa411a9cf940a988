package tensor

import (
	"archive/zip"
	"bytes"
	"hash/crc32"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// zipFile takes names and contents in turn.
func zipFile(t testing.TB, method uint16, members ...string) string {
	var out strings.Builder
	archive := zip.NewWriter(&out)
	for i := 0; i < len(members); i += 2 {
		member, err := archive.CreateHeader(&zip.FileHeader{Name: members[i], Method: method})
		require.NoError(t, err)
		_, err = member.Write([]byte(members[i+1]))
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return out.String()
}

var bigEndianPair = npyFile(1, npyDict("'>c8'", "(2,)"), "abcdefghijklmnop")

func TestNPZIsReadFromFilesAndStreams(t *testing.T) {
	large := noise(5000)
	want := []Tensor{
		{Name: "z", DType: C64, Shape: []int64{2}, Data: []byte("dcbahgfelkjiponm")},
		{Name: "a/b", DType: U8, Shape: []int64{5000}, Data: large},
	}
	for _, method := range []uint16{zip.Store, zip.Deflate} {
		plain := npyFile(2, npyDict("'|u1'", "(5000,)"), string(large))
		file := zipFile(t, method, "z.npy", bigEndianPair, "a/b.npy", plain)
		assert.Equal(t, want, mustOpen(t, tempFile(t, "in", file)).Tensors)

		streamed, err := loadStream(strings.NewReader(file), "")
		require.NoError(t, err)
		require.NoError(t, streamed.unpack(func(int64) error { return nil }))
		assert.Equal(t, want, streamed.Tensors)
		require.NoError(t, streamed.Close())
	}
}

func TestNoDamagedByteOfAnNPZGivesWrongValues(t *testing.T) {
	for _, method := range []uint16{zip.Store, zip.Deflate} {
		whole := zipFile(t, method, "z.npy", bigEndianPair)
		for at := range len(whole) {
			damaged := []byte(whole)
			damaged[at] ^= 0x81
			f, err := Open(tempFile(t, "in", string(damaged)))
			if err == nil {
				require.Len(t, f.Tensors, 1, at)
				require.Equal(t, "dcbahgfelkjiponm", string(f.Tensors[0].Data), at)
				require.NoError(t, f.Close())
			}
		}
	}
}

func TestBadNPZ(t *testing.T) {
	var boastful strings.Builder
	archive := zip.NewWriter(&boastful)
	_, err := archive.CreateRaw(&zip.FileHeader{
		Name: "x.npy", Method: zip.Deflate, UncompressedSize64: 1 << 50, CRC32: crc32.ChecksumIEEE(nil),
	})
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	for cause, file := range map[string]string{
		"too short for the size": boastful.String(),
		"truncated or damaged":   zipFile(t, zip.Store, "x.npy", bigEndianPair)[:100],
		"duplicate name":         zipFile(t, zip.Store, "x.npy", bigEndianPair, "x.npy", bigEndianPair),
		`holds "notes.txt"`:      zipFile(t, zip.Store, "notes.txt", ""),
		"invalid UTF-8":          zipFile(t, zip.Store, "\xff.npy", bigEndianPair),
		"not an npy file":        zipFile(t, zip.Deflate, "x.npy", "some other text"),
		"trailing bytes":         zipFile(t, zip.Deflate, "x.npy", bigEndianPair+"x"),
		"is truncated":           zipFile(t, zip.Deflate, "x.npy", bigEndianPair[:20]),
	} {
		path := tempFile(t, "in", file)
		_, err := Open(path)
		assert.ErrorContains(t, err, cause)
		assert.False(t, isMapped(t, path))
	}
}

func TestUnpackingIsRefusedBeyondTheCallersLimitOrFreeMemory(t *testing.T) {
	path := tempFile(t, "in", bigEndianPair)
	_, err := OpenIf(path, func(size int64) error {
		assert.EqualValues(t, 16, size)
		return errFull
	})
	require.ErrorIs(t, err, errFull)
	require.False(t, isMapped(t, path))

	huge := File{packed: []packedArray{{npyArray: npyArray{size: 1 << 50}}}}
	require.ErrorIs(t, huge.unpack(func(int64) error { return nil }), errNoMemory)
}

func TestWriteNPZWritesNothingIfATensorIsRefused(t *testing.T) {
	good := Tensor{Name: "x", DType: U8, Data: []byte{1}}
	for cause, bad := range map[string]Tensor{
		"no BF16":           {Name: "y", DType: BF16, Data: []byte{1, 2}},
		"duplicate name":    good,
		"without NUL":       {Name: "x\x00y", DType: U8, Data: []byte{1}},
		`would take it for`: {Name: "x.npy", DType: U8, Data: []byte{1}},
	} {
		var out bytes.Buffer
		assert.ErrorContains(t, WriteNPZ(&out, []Tensor{good, bad}), cause)
		assert.Zero(t, out.Len())
	}
}

func TestSafetensorsHasNoC128(t *testing.T) {
	assert.ErrorIs(t, WriteSafetensors(&recorder{}, []Tensor{{DType: C128, Data: noise(16)}}, nil), errNoC128)
	_, err := ParseHeader(`{"z":{"dtype":"C128","shape":[],"data_offsets":[0,16]}}`)
	assert.ErrorIs(t, err, errNoC128)
}
