package api

import (
	"cmp"
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// DefaultTTL is how long a token lasts unless its maker says otherwise.
const DefaultTTL = time.Hour

// TokenOptions describes a token to make.
type TokenOptions struct {
	Role     string   `json:"role,omitempty" enum:"worker,operator,viewer" doc:"The default is worker."`
	TTL      *Seconds `json:"ttl_seconds,omitempty" minimum:"0" doc:"The default is an hour, and 0 is for ever."`
	Uses     int      `json:"uses,omitempty" minimum:"1" doc:"How many workers it admits: one by default."`
	Reusable bool     `json:"reusable,omitempty" doc:"It admits any number, also under silent workers' names."`
}

// NewToken is a token that has just been made.
type NewToken struct {
	ID    string `json:"id"`
	Token string `json:"token" doc:"The pool keeps only a hash of it."`
}

func (s *Server) addTokenRoutes() {
	addRoute(s, route{id: "listTokens", method: http.MethodGet, path: "/tokens", summary: "List the tokens"},
		listTokens)
	addRoute(s, route{
		id: "createToken", method: http.MethodPost, path: "/tokens", status: http.StatusCreated,
		summary: "Make a token",
	}, createToken)
	addRoute(s, route{
		id: "revokeToken", method: http.MethodDelete, path: "/tokens/{token}",
		summary: "Revoke a token, which expels its workers or ends its open requests",
	}, revokeToken)
}

func listTokens(c *call, _ *none) ([]state.Grant, error) {
	grants := []state.Grant{}
	for _, grant := range sorted(c.state.Tokens) {
		shown := *grant
		shown.Hash = nil
		grants = append(grants, shown)
	}
	return grants, nil
}

func createToken(c *call, in *struct{ Body TokenOptions }) (NewToken, error) {
	options := in.Body
	grant := state.Grant{Role: cmp.Or(options.Role, state.RoleWorker)}
	if grant.Role == state.RoleWorker {
		grant.Uses, grant.Reusable = max(options.Uses, 1), options.Reusable
	} else if options.Uses != 0 || options.Reusable {
		return NewToken{}, wire.Errorf(wire.Invalid, "only a worker's token has uses, or is reusable")
	}
	ttl := DefaultTTL
	if options.TTL != nil {
		ttl = options.TTL.Duration()
	}
	// A repeated request must give the same token, which the log cannot hold. So its secret follows from the key.
	seed := cmp.Or(c.key, rand.Text())
	secretOf := func(receipt *state.Receipt) []byte { return c.derive("token", seed, receipt.ID) }
	receipt, err := c.commit(func(_ *state.State, receipt *state.Receipt) ([]state.Event, error) {
		grant.Hash, grant.ID = state.Hash(secretOf(receipt))
		if ttl > 0 {
			grant.Expires = time.Now().Add(ttl).UTC()
		}
		return []state.Event{state.TokenCreated{Grant: grant}}, nil
	})
	token := state.Token{
		Secret: secretOf(&receipt), PoolKey: trust.Public(c.server.config.Key), Coordinators: c.state.Addresses(),
	}
	_, id := state.Hash(token.Secret)
	return NewToken{id, token.Encode()}, err
}

type tokenPath struct {
	ID string `path:"token" doc:"The token's id."`
}

func revokeToken(c *call, in *tokenPath) (Applied, error) {
	return c.apply(func(s *state.State) ([]state.Event, error) { return s.Revoke(in.ID) })
}

// Tokens lists the pool's tokens.
func (c *Client) Tokens(ctx context.Context) ([]state.Grant, error) {
	return ask[[]state.Grant](ctx, c, request{method: http.MethodGet, path: "/tokens"})
}

// CreateToken makes a token.
func (c *Client) CreateToken(ctx context.Context, options TokenOptions) (NewToken, error) {
	return ask[NewToken](ctx, c, request{method: http.MethodPost, path: "/tokens", body: jsonBody(options)})
}

// RevokeToken ends the token that has an id.
func (c *Client) RevokeToken(ctx context.Context, id string) error {
	_, err := ask[Applied](ctx, c, request{method: http.MethodDelete, path: "/tokens/" + segment(id)})
	return err
}
