package api

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// maxFailures is how often in a minute the unknown tokens of one address may cost a read of etcd.
const maxFailures = 20

var errNoLease = huma.Error503ServiceUnavailable("this coordinator has lost etcd; try again, or ask another")

// authenticate finds out who calls, and takes the pool's latest state.
func (c *call) authenticate(local bool) error {
	s := c.server
	if local {
		c.role, c.origin = state.RoleOperator, "operator at "+s.config.ID
		return c.refresh()
	}
	scheme, text, _ := strings.Cut(c.request.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return huma.Error401Unauthorized("the request has no token; send the header `Authorization: Bearer TOKEN`")
	}
	token, err := state.ParseToken(text)
	if err != nil {
		return huma.Error401Unauthorized(err.Error())
	}
	c.secret = token.Secret
	c.lease = s.pool.Lease()
	if c.lease.Err() != nil {
		return errNoLease
	}
	known, _ := s.pool.Current()
	if err := c.checkToken(known); err != nil { // another coordinator may have just made the token
		from, _, _ := net.SplitHostPort(c.request.RemoteAddr)
		if s.failures.Add(from, 1, time.Now()) > maxFailures {
			return err
		}
	}
	if err := c.refresh(); err != nil {
		return err
	}
	grant, err := c.grantIn(c.state)
	if err != nil {
		return err
	}
	c.role, c.origin, c.expires = grant.Role, "token "+grant.ID, grant.Expires
	return nil
}

func (c *call) refresh() error {
	err := c.server.pool.Refresh(c)
	c.state, _ = c.server.pool.Current()
	return err
}

// grantIn returns the caller's token as a state has it, unless the API must refuse it.
func (c *call) grantIn(s *state.State) (*state.Grant, error) {
	grant, err := s.Authenticate(c.secret, time.Now())
	if err != nil {
		return nil, huma.Error401Unauthorized(err.Error())
	} else if grant.Role != state.RoleOperator && grant.Role != state.RoleViewer {
		return nil, huma.Error403Forbidden("token " + grant.ID + " only admits workers; " +
			"`token create --role operator` or `--role viewer` makes one for the API")
	}
	return grant, nil
}

// checkToken fails if the caller has a token that a state refuses.
func (c *call) checkToken(s *state.State) error {
	if c.secret == nil {
		return nil
	}
	_, err := c.grantIn(s)
	return err
}

// authorize refuses a caller whose role is not enough for a route.
func (c *call) authorize(needed string) error {
	if c.role != state.RoleOperator && c.role != needed {
		return huma.Error403Forbidden(c.origin + " is a " + c.role + "'s, and this needs an operator's")
	}
	return nil
}

// awaitDenial waits until the caller's token is revoked or expires, or this coordinator might not
// hear of that. It also returns when the request ends.
func (c *call) awaitDenial() error {
	for {
		current, changed := c.server.pool.Current()
		if err := c.checkToken(current); err != nil {
			return err
		}
		var expiry <-chan time.Time
		if !c.expires.IsZero() {
			expiry = time.After(time.Until(c.expires))
		}
		select {
		case <-changed:
		case <-expiry:
		case <-c.lease.Done():
			return errNoLease
		case <-c.Done():
			return nil
		}
	}
}

// explain replaces an error that only follows from the end of the request with the reason for that end.
func (c *call) explain(err error) error {
	if cause, ok := errors.AsType[huma.StatusError](context.Cause(c)); ok {
		return cause
	}
	return err
}

// challenge adds the header that goes with a refusal of the caller's token.
func challenge(w http.ResponseWriter, status int) {
	if status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", `Bearer realm="tensorferry"`)
	}
}
