package wire

import "os"

// Outbox takes frames for a client or a peer. Neither method may block, and
// Queue may not call back into its caller.
type Outbox interface {
	// Queue adds a frame, and the file that goes with it if there is one. Only
	// a Progress frame may be kept after it returns.
	Queue(f Frame, file *os.File)
	// Flush sends what was queued.
	Flush()
}

// Received is a frame from a peer, with the file of a Segment frame.
type Received struct {
	Frame Frame
	File  *os.File
}
