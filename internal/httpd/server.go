// Package httpd serves a worker's probes, metrics, events and profiles over
// HTTP. Nothing that it serves changes the worker.
package httpd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	ioTimeout    = 10 * time.Second // to read a request, and to write an answer
	idleTimeout  = 2 * time.Minute
	closeTimeout = time.Second
)

// Config says where and what to serve.
type Config struct {
	Addr  string // PORT or :PORT for loopback, or HOST:PORT
	Pprof bool
	// Status is called for each probe and scrape, from any goroutine. A probe needs no details.
	Status func(details bool) *wire.Status
	Events *events.Hub
	Log    *slog.Logger
}

// Server is a running HTTP server.
type Server struct {
	http   *http.Server
	addr   string
	cancel context.CancelFunc // ends the requests that last
	served sync.WaitGroup
}

func complete(addr string) (string, error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		port = addr
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", fmt.Errorf("HTTP address %.80q is not PORT or HOST:PORT, with a port from 0 to 65535", addr)
	}
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), nil
}

// Listen binds the address and serves in the background until Close.
func Listen(cfg Config) (*Server, error) {
	addr, err := complete(cfg.Addr)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("serving HTTP: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{addr: listener.Addr().String(), cancel: cancel}
	s.http = &http.Server{
		Handler:        routes(cfg),
		ReadTimeout:    ioTimeout,
		WriteTimeout:   ioTimeout,
		IdleTimeout:    idleTimeout,
		MaxHeaderBytes: 16 << 10,
		ConnState:      boundIdle(),
		ErrorLog:       slog.NewLogLogger(cfg.Log.Handler(), slog.LevelWarn),
		BaseContext:    func(net.Listener) context.Context { return ctx },
	}
	s.served.Go(func() {
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			cfg.Log.Error("HTTP server stopped", "error", err)
		}
	})
	return s, nil
}

// Addr returns the bound address, as HOST:PORT.
func (s *Server) Addr() string { return s.addr }

// Close gives the requests in progress a second to end, then cuts them off.
// It may be called twice.
func (s *Server) Close() error {
	defer time.AfterFunc(closeTimeout/4, s.cancel).Stop() // streams may take their last events
	defer s.cancel()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	err := s.http.Shutdown(ctx)
	if err != nil {
		err = s.http.Close()
	}
	s.served.Wait()
	return err
}

func routes(cfg Config) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(cfg.Status, func(state string) bool { return state != wire.StateFaulted }))
	mux.Handle("GET /readyz", probe(cfg.Status, func(state string) bool { return state == wire.StateAvailable }))
	mux.Handle("GET /metrics", metrics(cfg))
	mux.Handle("GET /events", streamEvents(cfg))
	if cfg.Pprof {
		mux.HandleFunc("GET /debug/pprof/{$}", listProfiles)
		mux.HandleFunc("GET /debug/pprof/{name}", serveProfile)
	}
	return mux
}

// probe answers with the worker's state and what explains it.
func probe(status func(details bool) *wire.Status, good func(state string) bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		s := status(false)
		text := s.State + "\n"
		if len(s.Missing) > 0 {
			text += "missing: " + strings.Join(s.Missing, ", ") + "\n"
		}
		if s.Fault != "" {
			text += "fault: " + s.Fault + "\n"
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("Cache-Control", "no-store")
		if !good(s.State) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, text)
	}
}

const maxIdle = 256

// boundIdle returns a ConnState hook that keeps the connections without a request in a lobby.
func boundIdle() func(net.Conn, http.ConnState) {
	idle := lobby.Lobby{Limit: maxIdle}
	var leaves sync.Map
	return func(conn net.Conn, state http.ConnState) {
		if leave, ok := leaves.LoadAndDelete(conn); ok {
			leave.(func() bool)()
		}
		if state == http.StateNew || state == http.StateIdle {
			leaves.Store(conn, idle.Enter(func(error) { _ = conn.Close() }))
		}
	}
}
