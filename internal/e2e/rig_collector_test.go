package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	service "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	common "go.opentelemetry.io/proto/otlp/common/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// collector takes OTLP exports on loopback, over HTTP and over gRPC.
type collector struct {
	service.UnimplementedTraceServiceServer
	t                *testing.T
	httpURL, grpcURL string
	requests         atomic.Int64 // over HTTP
	hangs, hangsUp   atomic.Bool  // likewise

	mu    sync.Mutex
	spans []span
}

// span is what a test needs of one. Its attributes include those of its worker, and the header "key" of its export.
type span struct {
	name, trace, id, parent string
	failure                 string
	attributes              map[string]string
}

func (s span) String() string { return s.name + " on " + s.attributes["tensorferry.worker"] }

func newCollector(t *testing.T) *collector {
	c := &collector{t: t}
	overHTTP := httptest.NewServer(c)
	t.Cleanup(overHTTP.Close)
	listener, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	overGRPC := grpc.NewServer()
	service.RegisterTraceServiceServer(overGRPC, c)
	go func() { _ = overGRPC.Serve(listener) }()
	t.Cleanup(overGRPC.Stop)
	c.httpURL, c.grpcURL = overHTTP.URL, "http://"+listener.Addr().String()
	return c
}

// exportFrom gives a host's programs the collector's address, and then more variables.
func (c *collector) exportFrom(h *host, variables ...string) *host {
	h.wrapper = append([]string{"env", "OTEL_EXPORTER_OTLP_ENDPOINT=" + c.httpURL, "OTEL_BSP_SCHEDULE_DELAY=10"}, variables...)
	h.wrapper = append(h.wrapper, "sh", "-c", `exec "$@"`, "sh") // env would take a path with "=" for a variable
	return h
}

func (c *collector) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.requests.Add(1)
	body, err := io.ReadAll(r.Body)
	export := new(service.ExportTraceServiceRequest)
	switch {
	case c.hangs.Load():
		<-r.Context().Done()
	case c.hangsUp.Load():
		panic(http.ErrAbortHandler)
	case err != nil, r.URL.Path != "/v1/traces", proto.Unmarshal(body, export) != nil:
		w.WriteHeader(http.StatusBadRequest)
	default:
		c.add(export, r.Header.Get("key"))
	}
}

func (c *collector) Export(ctx context.Context, export *service.ExportTraceServiceRequest) (*service.ExportTraceServiceResponse, error) {
	c.add(export, strings.Join(metadata.ValueFromIncomingContext(ctx, "key"), ","))
	return new(service.ExportTraceServiceResponse), nil
}

func (c *collector) add(export *service.ExportTraceServiceRequest, key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, source := range export.ResourceSpans {
		for _, scope := range source.ScopeSpans {
			for _, s := range scope.Spans {
				c.spans = append(c.spans, newSpan(s, source.Resource.Attributes, key))
			}
		}
	}
}

func newSpan(s *otlp.Span, ofWorker []*common.KeyValue, key string) span {
	attributes := map[string]string{"key": key}
	for _, a := range slices.Concat(ofWorker, s.Attributes) {
		attributes[a.Key] = a.Value.GetStringValue()
		if number, ok := a.Value.Value.(*common.AnyValue_IntValue); ok {
			attributes[a.Key] = fmt.Sprint(number.IntValue)
		}
	}
	return span{
		name: s.Name, failure: s.Status.GetMessage(), attributes: attributes,
		trace: fmt.Sprintf("%x", s.TraceId), id: fmt.Sprintf("%x", s.SpanId), parent: fmt.Sprintf("%x", s.ParentSpanId),
	}
}

func (c *collector) all() []span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

// await waits until the spans below a traceparent are just these. Each is given by the path that leads
// to it, such as "send on a > receive on b". It returns the spans by those paths.
func (c *collector) await(traceparent string, want ...string) map[string]span {
	c.t.Helper()
	slices.Sort(want)
	found := make(map[string]span)
	eventually(c.t, fmt.Sprintf("the collector has %q", want), func() (bool, any) {
		spans := slices.DeleteFunc(c.all(), func(s span) bool { return s.trace != traceparent[3:35] })
		var paths []string
		var descend func(parent, path string)
		descend = func(parent, path string) {
			for _, s := range spans {
				if s.parent == parent {
					paths = append(paths, path+s.String())
					found[path+s.String()] = s
					descend(s.id, path+s.String()+" > ")
				}
			}
		}
		descend(traceparent[36:52], "")
		slices.Sort(paths)
		return slices.Equal(paths, want) && len(spans) == len(want), []any{paths, spans}
	})
	return found
}

// traceparent is that of a sampled span, for those who continue from it.
func (s span) traceparent() string { return "00-" + s.trace + "-" + s.id + "-01" }

// traceparent is that of the first span of a numbered trace.
func traceparent(number int) string { return fmt.Sprintf("00-%032x-00000000000000aa-01", number) }
