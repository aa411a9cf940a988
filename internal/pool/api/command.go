package api

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"regexp"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

const keyHeader = "Idempotency-Key"

var (
	keyPattern = regexp.MustCompile(`^[!-~]{1,255}$`)

	errKeyReused = huma.Error422UnprocessableEntity("this idempotency key has been used for another request")
)

func keyParameter() *huma.Param {
	return &huma.Param{
		Name: keyHeader, In: "header", Schema: &huma.Schema{Type: huma.TypeString, Pattern: keyPattern.String()},
		Description: "If the same token repeats the request with this key, it is carried out once.",
	}
}

func (c *call) readKey() error {
	keys := c.request.Header.Values(keyHeader)
	if len(keys) == 0 {
		return nil
	} else if len(keys) > 1 || !keyPattern.MatchString(keys[0]) {
		return huma.Error400BadRequest("an idempotency key is 1 to 255 ASCII characters, without spaces")
	}
	c.key = keys[0]
	return nil
}

// derive hashes some values under the pool's key and the caller's secret. The log has no such secret,
// so its readers cannot even test a guess at the values.
func (c *call) derive(values ...any) []byte {
	mac := hmac.New(sha256.New, c.server.config.Key.Seed())
	_ = json.NewEncoder(mac).Encode([]any{c.secret, values})
	return mac.Sum(nil)
}

// digest is derive, short enough to store.
func (c *call) digest(values ...any) string { return hex.EncodeToString(c.derive(values...)[:16]) }

func (c *call) keyDigest() string { return c.digest("key", c.key) }

// Applied is the answer to a command that only changes the pool's state.
type Applied struct {
	Index uint64 `json:"index" doc:"The log has the command's events at or before this index."`
}

// apply carries out a command that only changes the pool's state.
func (c *call) apply(decide Decision) (Applied, error) {
	receipt, err := c.commit(func(s *state.State, _ *state.Receipt) ([]state.Event, error) { return decide(s) })
	return Applied{receipt.Index}, err
}

// commit stores a command's events, and in the same transaction its receipt, which decide may add to.
// If the command's key has a receipt already, commit stores nothing and returns that one.
func (c *call) commit(decide func(*state.State, *state.Receipt) ([]state.Event, error)) (state.Receipt, error) {
	command := c.request.Method + " " + c.request.URL.Path
	fresh := state.Receipt{ID: rand.Text(), Command: fmt.Sprintf("%.256s", command)}
	input, err := json.Marshal(c.input)
	if err != nil {
		return fresh, huma.Error400BadRequest("a number in the request is not finite")
	} else if c.key != "" {
		fresh.Key, fresh.Request = c.keyDigest(), c.digest("request", command, input)
	}
	var receipt state.Receipt
	err = c.server.pool.Append(c, c.origin, func(s *state.State) ([]state.Event, error) {
		if err := c.checkToken(s); err != nil {
			return nil, err
		}
		if earlier := s.Receipt(fresh.Key); earlier != nil && earlier.Request != fresh.Request {
			return nil, errKeyReused
		} else if earlier != nil {
			receipt = *earlier
			return nil, nil
		}
		receipt = fresh
		events, err := decide(s, &receipt)
		receipt.Time, receipt.Index = time.Now().UTC(), s.Index+uint64(len(events))
		if receipt.Key != "" || receipt.Worker != "" {
			events = append(events, state.CommandAccepted{Receipt: receipt})
		}
		return events, err
	})
	return receipt, err
}
