package state

import (
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"hash/crc32"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	tokenPrefix = "tf1."
	// SecretSize is the bytes of a token's secret.
	SecretSize = 32
)

// The roles of tokens. A worker's admits workers. An operator's may use all of the API, and a viewer's may read.
const (
	RoleWorker   = "worker"
	RoleOperator = "operator"
	RoleViewer   = "viewer"
)

// Roles lists them.
var Roles = []string{RoleWorker, RoleOperator, RoleViewer}

// Token is what its holder needs to reach a pool: whom to ask, how to know them, and what to say.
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

// Authenticate returns the token that has a secret, unless that has been revoked or has expired.
func (s *State) Authenticate(secret []byte, now time.Time) (*Grant, error) {
	hash, id := Hash(secret)
	switch grant := s.Tokens[id]; {
	case grant == nil || subtle.ConstantTimeCompare(grant.Hash, hash) != 1:
		return nil, wire.Errorf(wire.Rejected, "the token is not one of this pool's")
	case grant.Revoked:
		return nil, wire.Errorf(wire.Rejected, "token %s has been revoked", id)
	case !grant.Expires.IsZero() && !now.Before(grant.Expires):
		return nil, wire.Errorf(wire.Rejected, "token %s expired at %s", id, grant.Expires.Format(time.RFC3339))
	default:
		return grant, nil
	}
}

// Public returns the record as the API shows it, which is without the hash of a token's secret.
func (r Record) Public() Record {
	var created TokenCreated
	if r.Kind == reflect.TypeOf(created).Name() && json.Unmarshal(r.Data, &created) == nil {
		created.Grant.Hash = nil
		r.Data, _ = json.Marshal(created)
	}
	return r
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
