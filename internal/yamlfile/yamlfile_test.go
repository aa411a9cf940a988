package yamlfile

import (
	"encoding/binary"
	"fmt"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/require"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeffa: 1\r\nb: é\r\n")))
	for _, text := range []string{"a: 1\nb: é", "\ufeffa: 1  \r\nb: é \r\n", string(wide), "<<: {a: 1, b: x}\nb: é\n---\n"} {
		file, err := Parse("f", []byte(text))
		require.NoError(t, err)
		values := map[string]string{}
		for key, value := range Pairs(file.Root) {
			values[key.Value] = fmt.Sprint(value.Value, " on line ", key.Line)
		}
		require.Equal(t, map[string]string{"a": "1 on line 1", "b": "é on line 2"}, values, "%q", text)
	}
}

func TestMistakesNameTheirLineAndCause(t *testing.T) {
	bomb := "l0: &l0 [x, x]\n"
	for i := range 40 {
		bomb += fmt.Sprintf("l%d: &l%[1]d [*l%d, *l%[2]d]\n", i+1, i)
	}
	for text, want := range map[string]string{
		"a: 1\na: 2":      `f:2: the key "a" is already on line 1`,
		"a:\n\tb: 1":      "f:2: found character that cannot start any token; indent with spaces",
		"a: 1\n---\nb: 2": "f:2: a second document",
		"a: &x [*x]":      "contains itself",
		"a: \xe9":         "save the file as UTF-8",
		bomb:              "too large once its aliases are written out",
	} {
		_, err := Parse("f", []byte(text))
		require.ErrorContains(t, err, want)
	}
}
