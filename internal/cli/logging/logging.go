// Package logging makes a logger whose level and format a reload can change.
package logging

import (
	"context"
	"io"
	"log/slog"
	"sync/atomic"
)

// Switch sets how the loggers that come from it write.
type Switch struct {
	level slog.LevelVar
	json  atomic.Bool
}

// Set takes a level, and the format "text" or "json".
func (s *Switch) Set(level slog.Level, format string) {
	s.level.Set(level)
	s.json.Store(format == "json")
}

// IsJSON reports whether the format is "json".
func (s *Switch) IsJSON() bool { return s.json.Load() }

// Logger returns a logger that writes to w.
func (s *Switch) Logger(w io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: &s.level}
	return slog.New(handler{slog.NewTextHandler(w, options), slog.NewJSONHandler(w, options), s})
}

type handler struct {
	slog.Handler // of text
	json         slog.Handler
	setting      *Switch
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	if h.setting.IsJSON() {
		return h.json.Handle(ctx, r)
	}
	return h.Handler.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), h.json.WithAttrs(attrs), h.setting}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.json.WithGroup(name), h.setting}
}
