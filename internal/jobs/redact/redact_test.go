package redact

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func filterOf(values ...string) *Filter {
	f := new(Filter)
	for _, value := range values {
		f.Add([]wire.Secret{{Name: "S", Value: value}})
	}
	return f
}

func TestSecretsAreHiddenHoweverTheyArePrinted(t *testing.T) {
	const token, odd, key = "tok_9fQ2xLm7Zr41", `a/b"c d&e\f`, "BEGIN-KEY-1\nQUJDREVGR0hJ\nxyz==\n"
	f := filterOf(token, odd, key, "4711", "", " \n")
	for text, want := range map[string]string{
		"nothing to hide, état 471":  "nothing to hide, état 471",
		"<" + token + token + ">":    "<***>",
		"cut " + token[:9] + "...":   "cut ***...",
		"tail " + token[5:]:          "tail ***",
		"pin=4711.":                  "pin=***.",
		"?p=" + url.QueryEscape(odd): "?p=***",
		fmt.Sprintf("%q", key):       `"***\n"`,
		fmt.Sprintf("%q", odd):       `"***"`,
		"QUJDREVGR0hJ":               "***",
		"xyz==":                      "***",
	} {
		require.Equal(t, want, f.Hide(text))
	}
	for _, user := range []string{"u:", "us:", "use:"} {
		hidden := f.Hide(base64.StdEncoding.EncodeToString([]byte(user + token)))
		require.Contains(t, hidden, Mask)
		require.LessOrEqual(t, len(hidden), 16, hidden)
	}
}

func TestAFilterIsBoundedAndKeepsItsLatestSecrets(t *testing.T) {
	secret := func(n int) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, n))) }
	f := new(Filter)
	const count, remembered = 2000, 40 << 10 / 64
	for n := range count {
		f.Add([]wire.Secret{{Value: secret(n)}})
		require.Equal(t, Mask, f.Hide(secret(max(n-remembered, 0))))
	}
	require.Less(t, len(f.current.parts)+len(f.previous.parts), 2*generationSize+1000)
}

func TestASecretDoesNotPrintItself(t *testing.T) {
	frame := &wire.Job{Secrets: []wire.Secret{{Name: "TOKEN", Value: "opensesame"}}}
	printed := fmt.Sprintf("%v %+v %#v", frame, frame, frame)
	require.Equal(t, 3, strings.Count(printed, "TOKEN=***"))
	require.NotContains(t, printed, "opensesame")
}

func TestSecretsAreHiddenAsPythonEncodesThem(t *testing.T) {
	f := filterOf("pässwört😀", "a b/c d:e~f", "???>>>???>>>")
	for encoder, text := range map[string]string{
		"json.dumps":               `p\u00e4ssw\u00f6rt\ud83d\ude00`,
		"urllib.parse.quote":       "a%20b/c%20d%3Ae~f",
		"quote with nothing safe":  "a%20b%2Fc%20d%3Ae~f",
		"base64.urlsafe_b64encode": "Pz8_Pj4-Pz8_Pj4-",
	} {
		require.Equal(t, Mask, f.Hide(text), encoder)
	}
}
