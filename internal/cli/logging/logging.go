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
	return slog.New(handler{s, slog.NewTextHandler(w, options), slog.NewJSONHandler(w, options)})
}

type handler struct {
	setting    *Switch
	text, json slog.Handler
}

func (h handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.text.Enabled(ctx, level)
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	if h.setting.IsJSON() {
		return h.json.Handle(ctx, r)
	}
	return h.text.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.setting, h.text.WithAttrs(attrs), h.json.WithAttrs(attrs)}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.setting, h.text.WithGroup(name), h.json.WithGroup(name)}
}
