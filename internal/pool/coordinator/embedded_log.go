package coordinator

import (
	"log/slog"
	"slices"
	"strings"

	"go.uber.org/zap"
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

// etcdLog puts the embedded etcd's warnings and errors in the coordinator's log.
type etcdLog struct{ log *slog.Logger }

func newEtcdLogger(log *slog.Logger) *zap.Logger {
	format := zap.NewDevelopmentEncoderConfig()
	format.TimeKey, format.NameKey = zapcore.OmitKey, zapcore.OmitKey
	return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(format), zapcore.AddSync(etcdLog{log}), zap.WarnLevel))
}

// Write takes one entry: its level, its message and its fields, with tabs between them.
func (l etcdLog) Write(entry []byte) (int, error) {
	level, rest, _ := strings.Cut(strings.TrimSpace(string(entry)), "\t")
	message, fields, _ := strings.Cut(rest, "\t")
	write := l.log.Error
	if level == "WARN" {
		write = l.log.Warn
	}
	if !slices.ContainsFunc(harmless, func(text string) bool { return strings.HasPrefix(message, text) }) {
		write("the embedded etcd: "+message, "details", fields)
	}
	return len(entry), nil
}
