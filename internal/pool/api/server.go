// Package api is a pool's HTTP API: the server that a coordinator runs, and the client that the commands use.
//
// The server answers on two listeners. Over TLS a caller shows a token. On the socket in the state folder,
// every caller is an operator. Each route is declared once, with addRoute, which also puts it into the
// OpenAPI description and decides who may call it.
package api

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"runtime/debug"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

const (
	// SocketName is in a coordinator's state folder, so whoever may read that is an operator.
	SocketName = "coordinator.sock"

	maxHeaderBytes = 64 << 10
	// maxUnadmitted bounds the connections that have yet to show a valid token.
	maxUnadmitted = 1024
)

// Decision turns a state into the events that should follow it, or refuses.
type Decision = func(*state.State) ([]state.Event, error)

// Coordinator is what the server needs of the coordinator that runs it.
type Coordinator interface {
	// Current returns the latest state known here, and a channel that is closed when there is a newer one.
	Current() (*state.State, <-chan struct{})
	// Refresh makes Current show all that any coordinator has appended.
	Refresh(context.Context) error
	// Append decides on the latest state, and returns once the events are stored.
	Append(ctx context.Context, origin string, decide Decision) error
	// Records returns the next events after an index, or says that compaction has removed them.
	Records(ctx context.Context, after uint64) (records []*state.Record, compacted bool, _ error)
	// Lease ends when the coordinator can no longer be sure that it hears of changes.
	Lease() context.Context

	Leading() bool
	Warnings() []string
	// Heartbeat returns the latest of a worker's session, or nil if that is with another coordinator.
	Heartbeat(session string) *state.Beat
}

// Config configures a Server.
type Config struct {
	Coordinator Coordinator
	ID          string             // the coordinator's
	Key         ed25519.PrivateKey // the pool's
	Identity    *trust.Identity    // of that key
	Log         *slog.Logger
}

// Server serves the API of one coordinator.
type Server struct {
	config   Config
	pool     Coordinator
	mux      *http.ServeMux
	routes   huma.API
	failures lobby.Tally // of tokens that the pool does not know
	viewers  viewerConnections
}

// NewServer returns a server that has all the routes.
func NewServer(config Config) *Server {
	s := &Server{config: config, pool: config.Coordinator, mux: http.NewServeMux()}
	s.routes = newRoutes(s.mux)
	s.addDescriptionRoute()
	s.addStatusRoutes()
	s.addEventRoutes()
	s.addTokenRoutes()
	s.addSettingsRoutes()
	s.addGraphRoutes()
	s.addPlanRoute()
	s.addWorkerRoutes()
	s.addJobRoutes()
	s.addSubmitRoute()
	s.addCancelRoutes()
	s.addOutputRoutes()
	return s
}

// connection is what the requests of one connection share.
type connection struct {
	raw   net.Conn
	local bool        // it has come through the state folder
	admit func() bool // keeps it from being closed to make room
}

type connectionKey struct{}

// ServeLocal serves until ctx ends. The listener must accept operators only.
func (s *Server) ServeLocal(ctx context.Context, listener net.Listener) { s.serve(ctx, listener, nil) }

// ServeTLS serves the holders of tokens until ctx ends.
func (s *Server) ServeTLS(ctx context.Context, listener net.Listener, config *tls.Config) {
	s.serve(ctx, listener, config)
}

func (s *Server) serve(ctx context.Context, listener net.Listener, secure *tls.Config) {
	if secure != nil {
		listener = tls.NewListener(listener, secure)
	}
	unadmitted := lobby.Lobby{Limit: maxUnadmitted}
	var open sync.Map // of net.Conn to *connection
	var running sync.WaitGroup
	server := &http.Server{
		Handler: http.HandlerFunc(s.handle), MaxHeaderBytes: maxHeaderBytes, DisableGeneralOptionsHandler: true,
		ReadHeaderTimeout: 2 * trust.HandshakeTimeout, ReadTimeout: stallTimeout, WriteTimeout: stallTimeout,
		ErrorLog:    slog.NewLogLogger(s.config.Log.Handler(), slog.LevelDebug),
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		c := &connection{raw: conn, local: secure == nil}
		if outer, ok := conn.(*tls.Conn); ok {
			c.raw = outer.NetConn() // closing it sends no goodbye, which could wait
		}
		c.admit = unadmitted.Enter(func(error) { _ = c.raw.Close() })
		open.Store(conn, c)
		running.Add(1)
		return context.WithValue(ctx, connectionKey{}, c)
	}
	server.ConnState = func(conn net.Conn, now http.ConnState) {
		if now == http.StateClosed {
			c, _ := open.LoadAndDelete(conn)
			c.(*connection).admit()
			s.viewers.remove(c.(*connection))
			running.Done()
		}
	}
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil {
		s.config.Log.Error("the API has stopped", "cause", err)
	}
	for _, c := range open.Range {
		_ = c.(*connection).raw.Close()
	}
	running.Wait()
}

// handle lets no request reach the routes before it knows who calls.
func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	conn := r.Context().Value(connectionKey{}).(*connection)
	defer s.logPanic()
	w, r = limitStalls(w, r)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	ctx, end := context.WithCancelCause(r.Context())
	defer end(nil)
	c := &call{Context: ctx, server: s, request: r, response: w}
	if err := c.admit(conn); err != nil {
		writeProblem(w, err)
		return
	}
	if !conn.local {
		answered := make(chan struct{})
		defer close(answered)
		go func() {
			end(c.awaitDenial())
			select {
			case <-answered:
			case <-time.After(farewellTimeout):
				_ = conn.raw.Close()
			}
		}()
	}
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(ctx, callKey{}, c)))
}

// admit refuses a request whose caller is unknown or has too many connections, or that no route takes.
func (c *call) admit(conn *connection) error {
	if err := c.authenticate(conn.local); err != nil {
		return err
	}
	if c.role == state.RoleViewer {
		if err := c.server.viewers.add(conn, c.origin); err != nil {
			return err
		}
	}
	conn.admit()
	return c.checkRoute()
}

// logPanic reports a bug. The HTTP server's own log is not shown, since any stranger can fill that.
func (s *Server) logPanic() {
	if cause := recover(); cause != nil {
		if cause != http.ErrAbortHandler {
			s.config.Log.Error("a request to the API has failed", "cause", cause, "stack", string(debug.Stack()))
		}
		panic(http.ErrAbortHandler)
	}
}
