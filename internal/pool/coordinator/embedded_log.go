package coordinator

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap/zapcore"
)

// harmless has the beginnings of what a healthy embedded etcd warns of, and nobody need act on.
var harmless = []string{
	"Running http and grpc server on single port",
	"it isn't recommended to use default name",
	"simple token is not cryptographically signed",
	// In a first start, until the first write has reached the database.
	"Failed to detect schema version",
	"Failed to detect storage schema version",
	"failed to update storage version",
}

// etcdLog puts the embedded etcd's warnings and errors in the coordinator's log. It is a zapcore.Core.
type etcdLog struct{ log *slog.Logger }

func (etcdLog) Enabled(level zapcore.Level) bool { return level >= zapcore.WarnLevel }

func (l etcdLog) With(fields []zapcore.Field) zapcore.Core {
	return etcdLog{l.log.With(attributes(fields)...)}
}

func (l etcdLog) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	begins := func(text string) bool { return strings.HasPrefix(entry.Message, text) }
	if !l.Enabled(entry.Level) || slices.ContainsFunc(harmless, begins) {
		return checked
	}
	return checked.AddCore(entry, l)
}

func (l etcdLog) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	level := slog.LevelError
	if entry.Level == zapcore.WarnLevel {
		level = slog.LevelWarn
	}
	l.log.Log(context.Background(), level, "the embedded etcd: "+entry.Message, attributes(fields)...)
	return nil
}

func (etcdLog) Sync() error { return nil }

func attributes(fields []zapcore.Field) (pairs []any) {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	for _, key := range slices.Sorted(maps.Keys(encoder.Fields)) {
		pairs = append(pairs, key, encoder.Fields[key])
	}
	return pairs
}
