package wire

// Hello opens a client's connection.
type Hello struct {
	Version int
	Name    string // shown as the holder of what the client holds
	PID     int
	Worker  string // the worker that is meant; empty for whichever answers
}

func (*Hello) kind() kind { return 1 }

// Welcome accepts a Hello.
type Welcome struct {
	Version    int
	Name       string
	Generation uint64
	DeviceUUID string // empty in CPU mode
}

func (*Welcome) kind() kind { return 2 }

// Bye is the last frame to a client or peer that is refused or dropped.
type Bye struct {
	Error Error
}

func (*Bye) kind() kind { return 3 }

// Leave begins a clean close: the worker ends the client's waits and requeues
// the passes that it has not ended. Only releases may follow.
type Leave struct{}

func (*Leave) kind() kind { return 4 }

// Segment comes with a segment's file, before the first frame that refers to it.
type Segment struct {
	Source   uint64 // zero for the worker's own arena
	ID       uint32
	Size     int64
	Writable bool
}

func (*Segment) kind() kind { return 5 }

// Retire says that no later frame refers to a segment.
type Retire struct {
	Source uint64
	ID     uint32
}

func (*Retire) kind() kind { return 6 }

// Source introduces another worker whose arena the client will read. It comes
// with the pipe that keeps that worker from freeing what this one borrowed.
type Source struct {
	ID         uint64 // the id of the link between the two workers
	Name       string
	Generation uint64
}

func (*Source) kind() kind { return 7 }

// SourceGone says that no later frame refers to a source or its segments.
type SourceGone struct {
	ID uint64
}

func (*SourceGone) kind() kind { return 8 }

// Cancel withdraws a request. The request is still answered.
type Cancel struct {
	ID             uint64
	UnlessAccepted bool // leave a send's passes where they are already queued
	Undo           bool // if passes have been delivered for it, requeue and release them
}

func (*Cancel) kind() kind { return 9 }

// Reply answers a request that has no frame of its own for that, or that failed.
type Reply struct {
	ID    uint64
	Error Error
	Count int    // passes purged
	Body  []byte // a Status as JSON
}

func (*Reply) kind() kind { return 10 }

// Inspect asks for the worker's Status.
type Inspect struct {
	ID uint64
}

func (*Inspect) kind() kind { return 11 }

// Fork asks the worker to hold a client's deliveries for its forked child too. It
// comes with one end of a socket, on which the child releases them.
type Fork struct {
	Last uint64 // the highest id among them; later ones are still on their way to the parent
}

func (*Fork) kind() kind { return 80 }
