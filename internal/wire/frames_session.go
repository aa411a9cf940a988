package wire

// Hello opens a client's connection.
type Hello struct {
	Version int
	Name    string // shown as the holder of what the client holds
	PID     int
	Worker  string // the worker that is meant; empty for whichever answers
	Rings   bool   // after the Welcome, frames should travel on rings in shared memory
	Brief   bool   // it takes one place for tensors that lie together, and tables by their slot
}

// Welcome accepts a Hello. It comes with the file of the rings, if those were asked for.
type Welcome struct {
	Version    int
	Name       string
	Generation uint64
	DeviceUUID string // empty in CPU mode
	Brief      bool   // it takes tables by their slot
}

// Bye is the last frame to a client or peer that is refused or dropped.
type Bye struct {
	Error Error
}

// Leave begins a clean close: the worker ends the client's waits and requeues
// the passes that it has not ended. Only releases may follow.
type Leave struct{}

// Segment comes with a segment's file, before the first frame that refers to it.
type Segment struct {
	Source   uint64 // zero for the worker's own arena
	ID       uint32
	Size     int64
	Writable bool
}

// Retire says that no later frame refers to a segment.
type Retire struct {
	Source uint64
	ID     uint32
}

// Source introduces another worker whose arena the client will read. It comes
// with the pipe that keeps that worker from freeing what this one borrowed.
type Source struct {
	ID         uint64 // the id of the link between the two workers
	Name       string
	Generation uint64
}

// SourceGone says that no later frame refers to a source or its segments.
type SourceGone struct {
	ID uint64
}

// Cancel withdraws a request. The request is still answered.
type Cancel struct {
	ID             uint64
	UnlessAccepted bool // leave a send's passes where they are already queued
	Undo           bool // if passes have been delivered for it, requeue and release them
}

// Reply answers a request that has no frame of its own for that, or that failed.
type Reply struct {
	ID    uint64
	Error Error
	Count int    // passes purged
	Body  []byte // a Status as JSON
}

// Inspect asks for the worker's Status.
type Inspect struct {
	ID uint64
}

// Fork asks the worker to hold a client's deliveries for its forked child too. It
// comes with one end of a socket, on which the child releases them.
type Fork struct {
	Last uint64 // the highest id among them; later ones are still on their way to the parent
}
