package wire

import (
	"math"
	"strings"
	"time"
)

// Version is the protocol that this build speaks, to clients and to peers.
// MinVersion is the oldest that it accepts. FirstVersion is that of the first release.
const (
	Version      = 2
	MinVersion   = 1
	FirstVersion = 1
)

// Limits on what one frame may carry. docs/internals/protocol.md lists them for users.
const (
	MaxFrame       = 64 << 20 // bytes in a frame
	MaxFiles       = 64       // file descriptors with a frame
	MaxDescription = 32 << 20 // bytes of names, specs, places and metadata in a batch
	MaxTensors     = 1 << 18  // in a batch
	MaxPasses      = 1 << 16  // in a batch; also its destinations, over all passes
	MaxTensorName  = 4096     // bytes
	MaxName        = 255      // bytes in the name of a channel, key or client
	MaxWorkerName  = 64       // bytes
	MaxReason      = 4096     // bytes of a consumer's reason that reach the sender
	MaxLabels      = 256      // of a worker, a runner or a job
	MaxBytes       = 1 << 56  // in a batch, so that no sum of sizes overflows
)

// CheckVersion refuses a protocol older than MinVersion.
func CheckVersion(who string, version int) error {
	if version < MinVersion {
		return Errorf(Invalid, "%s speaks protocol version %d, and this side speaks versions %d to %d",
			who, version, MinVersion, Version)
	}
	return nil
}

// CheckBatch refuses a batch that is past a limit, given its tensors, its
// destinations and the size of its description.
func CheckBatch(tensors, routes, description int) error {
	switch {
	case tensors > MaxTensors:
		return Errorf(TooLarge, "a batch of %d tensors is above the limit of %d", tensors, MaxTensors)
	case routes > MaxPasses:
		return Errorf(TooLarge, "a batch with %d destinations is above the limit of %d", routes, MaxPasses)
	case description > MaxDescription:
		return Errorf(TooLarge, "a batch's names, shapes and metadata take %d bytes, above the limit of %d",
			description, MaxDescription)
	}
	return nil
}

// Microseconds encodes a ttl, rounding up so that a short one is not for ever.
func Microseconds(ttl time.Duration) int64 {
	if ttl <= 0 {
		return 0
	}
	return int64((ttl-1)/time.Microsecond) + 1
}

// Duration decodes a ttl, saturating.
func Duration(microseconds int64) time.Duration {
	return time.Duration(min(microseconds, math.MaxInt64/int64(time.Microsecond))) * time.Microsecond
}

// Clip bounds text that another process chose.
func Clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.Clone(strings.ToValidUTF8(text[:limit], ""))
}
