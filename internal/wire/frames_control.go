package wire

// Verb is what a Control frame asks for.
type Verb string

// The verbs, and what each answers with.
const (
	VerbStatus Verb = "status" // a Status
	VerbDrain  Verb = "drain"  // a DrainReport, after which the worker stops
	VerbStop   Verb = "stop"   // a StopReport, after which the worker stops
	VerbReload Verb = "reload" // a ReloadReport

	VerbReloadPeer Verb = "reload-peer" // the ReloadReport of the worker named by Peer
)

// Control opens a connection that carries one operator's request, in place of a
// Hello. The worker answers with a Reply, whose Body is JSON, or with a Bye.
type Control struct {
	Version int
	Worker  string // the worker that is meant
	Verb    Verb
	Timeout int64 // microseconds that a drain may take; zero for the worker's own setting
	Drain   bool  // let the passes in flight end before a reload
	Peer    string
}

// Reload asks a worker to read its configuration again, and is forwarded if it
// names a peer. The Reply's Body is a ReloadReport.
type Reload struct {
	ID      uint64
	Worker  string
	Timeout int64 // as in Control
	Drain   bool
}

// Leaving tells a peer that this worker is draining, and will refuse its passes.
type Leaving struct{}
