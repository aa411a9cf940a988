package tensor

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
)

// parseAnything parses a file, and returns nil if it is refused. Either way the
// cost follows the file's size, and not what it claims.
func parseAnything(t *testing.T, content string) (file *File) {
	data := []byte(content)
	var err error
	parsetest.BoundHeap(t, 64*len(data), func() { file, err = parse(data, "x") })
	if err != nil {
		require.Less(t, len(err.Error()), 4096, "an error quotes only a little of the file")
		return nil
	}
	if len(file.packed) > 0 || isZip(content) {
		return nil // its tensors are not simply the rest of the file
	}
	var tensors []byte
	for _, x := range file.Tensors {
		_, err := x.Size()
		require.NoError(t, err)
		tensors = append(tensors, x.Data...)
	}
	require.True(t, bytes.HasSuffix(data, tensors), "the tensors are the rest of the file")

	streamed, err := loadStream(strings.NewReader(content), "x")
	require.NoError(t, err)
	require.Equal(t, file.Tensors, streamed.Tensors)
	require.NoError(t, streamed.Close())
	return file
}

func FuzzSafetensors(f *testing.F) {
	f.Add(untidySafetensors[lengthSize:len(untidySafetensors)-9], "x12345678")
	f.Add(`{"__metadata__":{"k":"v\n"},`+u8Entry("a", 0, 4)+"}", "1234")
	f.Add("\x00\x00\x00\x05\x00\x00\x00\x00", "{}") // a header length that the file lacks
	for _, c := range badHeaders {
		f.Add(c.header, "1234")
	}
	f.Fuzz(func(t *testing.T, header, data string) {
		parseAnything(t, header+data)
		file := parseAnything(t, safetensorsFile(header, data))
		if file == nil {
			return
		}
		require.Equal(t, safetensorsFile(header, data), string(Preamble(file.Header))+data)
		requireRoundTrip(t, file.Tensors, file.Metadata)

		// The standard library finds the same names and metadata.
		var entries map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(header), &entries))
		if raw, ok := entries[metadataKey]; ok {
			var metadata map[string]string
			require.NoError(t, json.Unmarshal(raw, &metadata))
			require.Equal(t, metadata, file.Metadata)
			delete(entries, metadataKey)
		}
		require.Len(t, file.Tensors, len(entries))
		for _, x := range file.Tensors {
			require.Contains(t, entries, x.Name)
		}
	})
}

func FuzzNPY(f *testing.F) {
	f.Add(byte(3), "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 2)}", "abcd")
	f.Add(byte(0), "", "\x02\x00\xff\xff\xff\x7f{}") // a header length that the file lacks
	for _, dict := range goodDicts {
		f.Add(byte(2), dict, "ab")
	}
	for _, c := range badDicts {
		f.Add(byte(1), c.dict, "1234")
	}
	f.Fuzz(func(t *testing.T, major byte, dict, data string) {
		parseAnything(t, npyMagic+data)
		file := parseAnything(t, npyFile(major, dict, data))
		if file == nil {
			return
		}
		want := file.Tensors[0]
		var out strings.Builder
		require.NoError(t, WriteNPY(&out, want))
		again := parseAnything(t, out.String())
		require.NotNil(t, again)
		want.Data, want.Strides = packed(t, want), nil
		require.Equal(t, []Tensor{want}, again.Tensors)
	})
}
