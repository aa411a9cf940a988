package state

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"regexp"
	"slices"
	"strings"
)

const (
	tokenPrefix = "tf1."
	// SecretSize is the bytes of a token's secret.
	SecretSize = 32
)

// Token is what a worker needs to join: whom to ask, how to know them, and what to say.
type Token struct {
	Secret       []byte
	PoolKey      []byte
	Coordinators []string
}

var tokenText = regexp.MustCompile(regexp.QuoteMeta(tokenPrefix) + `[\w-]{20,}`)

// Redact hides the tokens in a message.
func Redact(message string) string {
	return tokenText.ReplaceAllString(message, tokenPrefix+"(hidden)")
}

// Hash returns what is stored of a secret, and the id by which it is known.
func Hash(secret []byte) (hash []byte, id string) {
	sum := sha256.Sum256(secret)
	return sum[:], hex.EncodeToString(sum[:6])
}

// Encode returns the token's text.
func (t *Token) Encode() string {
	body := slices.Concat(t.Secret, t.PoolKey, []byte(strings.Join(t.Coordinators, ",")))
	body = binary.BigEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	return tokenPrefix + base64.RawURLEncoding.EncodeToString(body)
}

// ParseToken reads a token. Its error never quotes it.
func ParseToken(text string) (*Token, error) {
	const fixed = SecretSize + ed25519.PublicKeySize
	encoded, ok := strings.CutPrefix(strings.Trim(text, "\ufeff \t\r\n"), tokenPrefix)
	if !ok {
		return nil, errors.New("that is not a token: one starts with " + tokenPrefix +
			" and comes from `tensorferry token create`")
	}
	body, err := base64.RawURLEncoding.DecodeString(encoded)
	end := len(body) - crc32.Size
	if err != nil || end <= fixed || crc32.ChecksumIEEE(body[:end]) != binary.BigEndian.Uint32(body[end:]) {
		return nil, errors.New("the token is damaged or cut short")
	}
	return &Token{body[:SecretSize], body[SecretSize:fixed], strings.Split(string(body[fixed:end]), ",")}, nil
}
