package client

import (
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type (
	// Message is a pass to send. Its fields are To, a list of "worker/channel";
	// Key, to publish it under; Tensors; Metadata; TTL; and Traceparent.
	Message = sender.Message
	// Receipt follows a send, with the methods Staged, Accepted, Done, Cancel
	// and Copied.
	Receipt = sender.Receipt
	// SendError lists, in Outcomes, what became of each destination of a send.
	SendError = sender.SendError
	// Outcome is the Result at one destination, To, of one Pass of a batch.
	Outcome = sender.Outcome
	// Result is OK, Failed or Unknown.
	Result = sender.Result

	// Layers is the part of a model that a runner is given: the layers from Start up to, and
	// without, Stop, of the model's Total. It is zero for a node that states no layers.
	Layers = wire.Layers

	// Status is what `tensorferry status --json` prints.
	Status = wire.Status
)

// The parts of a Status.
type (
	DeviceStatus   = wire.DeviceStatus
	ArenaStatus    = wire.ArenaStatus
	HolderStatus   = wire.HolderStatus
	ChannelStatus  = wire.ChannelStatus
	GraphStatus    = wire.GraphStatus
	KeyStatus      = wire.KeyStatus
	RunnerStatus   = wire.RunnerStatus
	CacheStatus    = wire.CacheStatus
	WeightsStatus  = wire.WeightsStatus
	DownloadStatus = wire.DownloadStatus

	NamedCacheStatus = wire.NamedCacheStatus
)

// The results at a destination.
const (
	OK      = sender.OK
	Failed  = sender.Failed
	Unknown = sender.Unknown // the answer did not come; the pass may have arrived
)

// The kinds of error, for errors.Is.
var (
	ErrInvalid     error = wire.Invalid     // the request can never succeed as it is
	ErrFull        error = wire.Full        // no room now, in the arena or the channel
	ErrTooLarge    error = wire.TooLarge    // larger than the arena or a limit
	ErrNoMemory    error = wire.NoMemory    // the arena could not grow or spill
	ErrNotFound    error = wire.NotFound    // no such key or weights, or no such tensor
	ErrUnreachable error = wire.Unreachable // no such worker is running
	ErrUnavailable error = wire.Unavailable // the worker is booting, draining or faulted
	ErrLost        error = wire.Lost        // this client's worker, or a peer, went away
	ErrCancelled   error = wire.Cancelled   // the request was withdrawn
	ErrExpired     error = wire.Expired     // the pass outlived its ttl
	ErrPurged      error = wire.Purged      // the pass was purged with its channel
	ErrRejected    error = wire.Rejected    // a consumer failed the pass, or three died with it
	ErrClosed      error = wire.Closed      // the client was closed
)
