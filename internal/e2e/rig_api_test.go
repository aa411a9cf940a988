package e2e

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"iter"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/tensor"
)

const withAPI = "--api " + anyPort

var servingAPI = regexp.MustCompile(`msg="serving the API" url=(\S+)\n`)

// url returns where the coordinator that runs now serves its API.
func (p *pool) url() string { return servingAPI.FindStringSubmatch(p.coordinator.stderr.String())[1] }

// caller is a plain HTTP client, which verifies a coordinator by the certificate in its state folder.
type caller struct {
	t     *testing.T
	pool  *pool
	token string
	http  *http.Client
}

func (p *pool) caller(token string) *caller {
	roots := x509.NewCertPool()
	require.True(p.t, roots.AppendCertsFromPEM(p.read("state/api-ca.pem")))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	return &caller{p.t, p, token, &http.Client{Transport: transport}}
}

func (p *pool) as(role string) *caller { return p.caller(p.token("--role " + role)) }

// request makes one from "METHOD PATH", and headers in pairs.
func (c *caller) request(line string, body io.Reader, headers ...string) *http.Request {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(soon(c.t), method, c.pool.url()+path, body)
	require.NoError(c.t, err)
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	return request
}

func (c *caller) open(line string, body []byte, headers ...string) *http.Response {
	c.t.Helper()
	response, err := c.http.Do(c.request(line, bytes.NewReader(body), headers...))
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

// call returns the body of an answer, which must have the status.
func (c *caller) call(status int, line string, body []byte, headers ...string) string {
	c.t.Helper()
	response := c.open(line, body, headers...)
	text, err := io.ReadAll(response.Body)
	require.NoError(c.t, err)
	require.Equal(c.t, status, response.StatusCode, "%s: %.2000s", line, text)
	return string(text)
}

// events opens a stream, and returns what gives its next event. That reports false at the stream's end.
func (c *caller) events(path string, headers ...string) func() (sse.Event, bool) {
	c.t.Helper()
	response := c.open("GET "+path, nil, headers...)
	require.Equal(c.t, http.StatusOK, response.StatusCode)
	next, stop := iter.Pull2(sse.Read(response.Body, &sse.ReadConfig{MaxEventSize: 8 << 20}))
	c.t.Cleanup(stop)
	return func() (sse.Event, bool) {
		event, err, more := next()
		require.NoError(c.t, err)
		return event, more
	}
}

// remoteHost returns a host that has nothing but the program and a token, and the flags with which it reaches the pool.
func (c *caller) remoteHost() (_ *host, flags string) {
	h := c.pool.another()
	h.write("token", []byte(c.token+"\n"))
	return h, " --token-file token --pool " + c.pool.url()
}

func fromJSON[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

type madeByAPI struct{ ID, Token string }

// jobFile returns the input of a job whose runner does what is named, and the file of its result's tensors.
func jobFile(t *testing.T, number, size int, do string) (input []byte, result []tensor.Tensor) {
	m := message("", number, append(slices.Repeat([]int{4 << 20}, size/(4<<20)), size%(4<<20), 8)...)
	m.Metadata["do"] = do
	var file bytes.Buffer
	require.NoError(t, tensor.WriteSafetensors(&file, m.Tensors, m.Metadata))
	return file.Bytes(), inverted(m.Tensors)
}

func (h *host) requireTensors(name string, want []tensor.Tensor) {
	h.t.Helper()
	file, err := tensor.Open(h.path(name))
	require.NoError(h.t, err)
	defer func() { _ = file.Close() }()
	byName := func(tensors []tensor.Tensor) map[string][]byte {
		data := make(map[string][]byte)
		for _, t := range tensors {
			data[t.Name] = t.Data
		}
		return data
	}
	got := byName(file.Tensors)
	require.Len(h.t, got, len(want))
	for name, data := range byName(want) {
		require.True(h.t, bytes.Equal(data, got[name]), "tensor %s differs", name)
	}
}
