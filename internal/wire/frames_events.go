package wire

// Subscribe opens a connection that carries the worker's events, in place of a
// Hello. It works during boot too, and the subscriber sends nothing more.
//
// The worker refuses with a Bye, or accepts with an Events frame at once. More of
// those follow, and then a Bye: without an error if the stream is complete (all
// that was asked for, or the worker stopped), and with Full if the subscriber was
// cut off for falling behind. One that is not reading may find only an EOF.
type Subscribe struct {
	Version int
	Worker  string // the worker that is meant
	// Cursor resumes after the event that it came with. If the events since are
	// gone, or it is of another life of the worker, the stream opens with the
	// notices stream.gap, stream.snapshot and stream.health. One from the future is
	// Invalid. Without it the stream starts at the oldest event remembered.
	Cursor  string
	Follow  bool // go on with new events, rather than end at the present
	FromNow bool // without a Cursor, leave out what is remembered
}

// Events carries whole lines to a subscriber, each an Event as JSON and a newline.
// The first frame has none, and neither has a keepalive.
type Events struct {
	Lines []byte
}

// Begin opens an application's operation on a client's connection, and reserves
// the slot for its terminal event. With no slot free it is open all the same, but
// its progress is dropped and it can have no terminal event.
//
// Begin, Emit and Conclude are answered only if ID is not zero, by a Reply with a
// Submission as JSON in Body, or with an Error for what can never be right. Such
// a frame is counted and skipped, and the connection goes on.
type Begin struct {
	ID        uint64
	Operation uint64 // the client's own number for it: not zero, and not open already
	Parent    uint64 // an open root of this connection, or zero to open a root
}

// Emit submits an application's event; see Check. A terminal event ends its
// operation, which must still be concluded.
type Emit struct {
	ID uint64
	// Operation is the client's number. With zero the event belongs to none, which
	// suits only the state class.
	Operation uint64
	Kind      string
	Severity  Severity // empty for the kind's own
	Subjects  []Subject
	Summary   string
	Reason    string
	// The event has progress if its class is progress or either is not zero.
	Done, Total uint64
}

// Subject names something that an event is about, such as a request or a model.
type Subject struct {
	Key, Value string
}

// Conclude closes an operation, and frees its number. If the operation gave no
// terminal event the worker makes one, operation.abandoned, as it does for those
// open at a client's EOF and for children 2 s after their root has ended.
type Conclude struct {
	ID        uint64
	Operation uint64
	// Cancel says that the work never began, so nothing is emitted. An operation
	// that has had an event or a child is closed as without it.
	Cancel bool
}
