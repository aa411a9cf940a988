package yamlfile

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	forms := parsetest.Resaved("a: 1  \nb: é \n \t\n\t")
	forms["merged"] = []byte("<<: {a: 1, b: x}\nb: é\n---\n")
	for form, text := range forms {
		file, err := Parse("f", text)
		require.NoError(t, err)
		values := map[string]string{}
		for key, value := range Pairs(file.Root) {
			values[key.Value] = fmt.Sprint(value.Value, " on line ", key.Line)
		}
		require.Equal(t, map[string]string{"a": "1 on line 1", "b": "é on line 2"}, values, form)
	}
}

func TestMistakesNameTheirLineAndCause(t *testing.T) {
	bomb := "l0: &l0 [x, x]\n"
	for i := range 40 {
		bomb += fmt.Sprintf("l%d: &l%[1]d [*l%d, *l%[2]d]\n", i+1, i)
	}
	for text, want := range map[string]string{
		"a: 1\na: 2":            `f:2: the key "a" is already on line 1`,
		"a:\n\tb: 1":            "f:2: found character that cannot start any token; indent with spaces",
		"a: 1\n---\nb: 2":       "f:2: a second document",
		"a: &x [*x]":            "contains itself",
		"a: \xe9":               "f:1: a character cannot be decoded; save the file as UTF-8",
		"a: 1\nb: \x1b":         "f:2: the character U+001B is not allowed",
		"a: 1\nb:\u00a02\nc: 3": "f:2: a no-break space",
		"a:1\nb: 2":             "f:2: mapping values are not allowed in this context; check the indentation, put a space after",
		"a: \u00e9\nb: e\u0301": `f:2: "e\u0301" looks like "\u00e9" on line 1`,
		bomb:                    "too large once its aliases are written out",
	} {
		_, err := Parse("f", []byte(text))
		require.ErrorContains(t, err, want)
	}
}
