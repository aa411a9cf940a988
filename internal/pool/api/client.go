package api

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

const (
	// startGrace is how long a client tries again, for a coordinator that is starting.
	startGrace  = 10 * time.Second
	resumeAfter = 250 * time.Millisecond
)

// Client calls the API of a coordinator. Its methods are beside their routes.
type Client struct {
	transport *http.Transport // it follows no redirect and uses no proxy, so the token goes nowhere else
	base      string
	token     string // empty for a state folder
}

// Local returns a client of the coordinator that has a state folder.
func Local(folder string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := statedir.Dial(ctx, folder, SocketName, startGrace)
		if err != nil {
			return nil, fmt.Errorf("no coordinator is running with the state folder %s: %w", folder, err)
		}
		return conn, nil
	}
	return &Client{transport: newTransport(dial), base: "http://coordinator"}
}

// Remote returns a client of the coordinator at a URL.
func Remote(address, token string) (*Client, error) {
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery+u.Fragment != "" {
		return nil, errors.New("the pool's URL must have the form https://HOST:PORT")
	}
	parsed, err := state.ParseToken(token)
	if err != nil {
		return nil, err
	}
	transport := newTransport((&net.Dialer{Timeout: trust.HandshakeTimeout}).DialContext)
	transport.TLSClientConfig = clientTLS(parsed.PoolKey, u.Hostname())
	base := strings.TrimSuffix(strings.TrimSuffix(u.String(), "/"), "/v1")
	return &Client{transport: transport, base: base, token: parsed.Encode()}, nil
}

func newTransport(dial func(context.Context, string, string) (net.Conn, error)) *http.Transport {
	return &http.Transport{
		DialContext: dial, DisableKeepAlives: true, DisableCompression: true,
		TLSHandshakeTimeout: 2 * trust.HandshakeTimeout, ExpectContinueTimeout: stallTimeout,
	}
}

// request is a call of a route.
type request struct {
	method, path string // the path is escaped, and under /v1
	query        url.Values
	header       http.Header
	body         *body
}

// body can be sent more than once.
type body struct {
	mediaType string
	size      int64
	open      func() io.ReadCloser
}

func bytesBody(mediaType string, data []byte) *body {
	return &body{mediaType, int64(len(data)), func() io.ReadCloser { return io.NopCloser(bytes.NewReader(data)) }}
}

func jsonBody(value any) *body {
	data, _ := json.Marshal(value)
	return bytesBody(jsonType, data)
}

// segment escapes a name for a path. Names that a server would clean away become ones that it does not know.
func segment(name string) string {
	return cmp.Or(strings.ReplaceAll(url.PathEscape(name), ".", "%2E"), "%20")
}

// ask makes a request whose answer is JSON.
func ask[T any](ctx context.Context, c *Client, r request) (answer T, _ error) {
	response, err := c.send(ctx, r)
	if err != nil {
		return answer, err
	}
	defer func() { _ = response.Body.Close() }()
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("the coordinator's answer: %w", err)
	}
	return answer, nil
}

// send returns the response to a request that has succeeded. While a URL does not answer, it tries
// again for a moment. A command then has the same idempotency key each time.
func (c *Client) send(ctx context.Context, r request) (*http.Response, error) {
	header := make(http.Header)
	maps.Copy(header, r.header)
	maps.DeleteFunc(header, isEmpty)
	if c.token != "" {
		header.Set("Authorization", "Bearer "+c.token)
	}
	if c.token != "" && r.method != http.MethodGet {
		header.Set(keyHeader, rand.Text())
	}
	var firstFailure time.Time
	response, err := backoff.Retry(ctx, func() (*http.Response, error) {
		response, err := c.sendOnce(ctx, r, header)
		if err == nil {
			return response, nil
		}
		firstFailure = cmp.Or(firstFailure, time.Now())
		if c.token == "" || errors.Is(err, errUntrusted) || time.Since(firstFailure) > startGrace {
			return nil, backoff.Permanent(err)
		}
		return nil, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(resumeAfter)), backoff.WithMaxElapsedTime(0))
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, ctx.Err()
	case err != nil && c.token != "":
		return nil, fmt.Errorf("the coordinator at %s: %w", c.base, err)
	case err != nil:
		return nil, err
	case response.StatusCode < http.StatusMultipleChoices:
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	problem := huma.ErrorModel{Status: response.StatusCode, Detail: "the coordinator answers " + response.Status}
	_ = json.NewDecoder(io.LimitReader(response.Body, 4*maxBodyBytes)).Decode(&problem)
	return nil, errorOf(&problem)
}

// isEmpty finds the parameters that a request leaves out.
func isEmpty(_ string, values []string) bool { return strings.Join(values, "") == "" }

func (c *Client) sendOnce(ctx context.Context, r request, header http.Header) (*http.Response, error) {
	query := maps.Clone(r.query)
	maps.DeleteFunc(query, isEmpty)
	address := strings.TrimSuffix(c.base+"/v1"+r.path+"?"+query.Encode(), "?")
	out, err := http.NewRequestWithContext(ctx, r.method, address, nil)
	if err != nil {
		return nil, err
	}
	out.Header = header.Clone()
	if r.body != nil {
		out.Header.Set("Content-Type", r.body.mediaType)
		out.Body, out.ContentLength = r.body.open(), r.body.size
	}
	response, err := c.transport.RoundTrip(out)
	if c.token == "" && errors.Is(err, io.EOF) {
		return nil, errors.New("the coordinator has hung up; it has stopped, " +
			"or belongs to another user or to an earlier release")
	}
	return response, err
}
