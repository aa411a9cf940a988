package state

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
)

// FuzzToken makes its tokens too, since chance alone would never match a checksum.
func FuzzToken(f *testing.F) {
	f.Add([]byte("key"), "head:7400,[::1]:1", uint(9), byte('A'), "tf1.AAAA")
	f.Fuzz(func(t *testing.T, keys []byte, coordinators string, at uint, typo byte, anything string) {
		parse := func(text string) (token *Token) {
			var err error
			if parsetest.BoundHeap(t, 32*len(text), func() { token, err = ParseToken(text) }); err != nil {
				require.Regexp(t, `^(that is not a token: [^\n]{50,70}|the token is damaged or cut short)$`, err.Error(), "it quotes nothing")
			}
			return token
		}
		if token := parse(anything); token != nil {
			require.Equal(t, token, parse(token.Encode()))
		}
		keys = bytes.Repeat(append(keys, 1), 2*SecretSize)
		token := &Token{keys[:SecretSize], keys[SecretSize : 2*SecretSize], strings.Split("h"+coordinators, ",")}
		text := token.Encode()
		require.Equal(t, token, parse("\ufeff "+text+" \r\n"))
		require.Equal(t, "bad "+tokenPrefix+"(hidden).", Redact("bad "+text+"."))

		at %= uint(len(text))
		for _, damaged := range []string{text[:at], text[:at] + string(typo) + text[at+1:]} {
			if other := parse(damaged); other != nil {
				require.Equal(t, token, other, "a slip gives no other token")
			}
		}
	})
}
