package checkpoint

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func manifest(fields ...string) string { return magic + separator + strings.Join(fields, separator) }

func TestAManifestNamesOnlyFilesInsideItsFolder(t *testing.T) {
	for _, name := range []string{"", ".", "..", "../x", "/x", "a//b", "a/../../x", "a\nb", `a\b`, "\xff"} {
		_, err := Parse(manifest("a.safetensors", "{}", name, "0"))
		assert.ErrorContains(t, err, "relative path", name)
	}
}

func TestMetadataIsWhatAllShardsAgreeOn(t *testing.T) {
	m, err := Parse(manifest(
		"a.safetensors", `{"__metadata__":{"format":"pt","part":"1","only":""}}`,
		"b.safetensors", `{"__metadata__":{"format":"pt","part":"2"}}`,
	))
	require.NoError(t, err)
	require.Equal(t, map[string]string{"format": "pt", marker: "1"}, m.Metadata)
}

func FuzzManifest(f *testing.F) {
	f.Add(manifest("a/a.safetensors", `{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}`, "b", "2"))
	f.Add(manifest("b", "2"))
	f.Add(manifest())
	f.Fuzz(func(t *testing.T, text string) {
		m, err := Parse(text)
		if err != nil {
			return
		}
		count := 0
		for _, file := range m.Files {
			count += file.Count
		}
		require.Len(t, m.Tensors, count)
		whole, _ := m.Hash(t.Context(), [][]byte{[]byte("abc")})
		cut, _ := m.Hash(t.Context(), [][]byte{nil, []byte("ab"), {}, []byte("c")})
		require.Equal(t, whole, cut)
	})
}
