package wire

// Mail carries a letter from a graph's runtime on one worker to that on another.
type Mail struct {
	Instance uint64
	Letter   Letter
	Parcels  []Parcel `limit:"MaxTensors"`
}

// Handle names a request on every worker. It has its conductor's generation,
// and is never reused.
type Handle struct {
	Conductor  uint32 // among the graph's workers
	Generation uint64
	Number     uint64
}

// LetterKind says what a Letter means, and which of its fields count.
type LetterKind uint8

// The kinds of letter. Walk and Pass say which run of a walk a letter belongs to.
const (
	// Numbers lists the node names that have a runner, Body has a 1 for each worker
	// that the sender can reach, and Flag says that it drains. Request is the last that it has admitted.
	// Count is 1 once it takes no new request in this instance, and 2 once those that it took have ended.
	LetterRoster LetterKind = iota + 1

	// From the conductor.
	LetterAdmit     // Numbers has a replica for each stage, Body the parameters; Flag asks for timings
	LetterFeed      // send the walk its input Index; Flag says that it came with the request
	LetterUnpersist // Body is the signal's name; Flag as for LetterFeed
	LetterStart     // Numbers has the items so far of each stream that the walk feeds
	LetterClose     // stream Index ends after Count items
	LetterRemove    // Flag says that a worker was lost, so no leader's word is awaited

	// To the conductor.
	LetterResult  // the tensors of result Index; Numbers as for LetterCounts
	LetterDone    // Numbers as for LetterStart; Flag says that a stream has more for the walk
	LetterFail    // with Error
	LetterRemoved // Numbers has the timings: a node, and then four figures

	// Between any two.
	LetterEdge    // the tensors for slot Index in the iteration Loops
	LetterItems   // items of stream Index, from number Count on
	LetterVerdict // the sender has done its part of the iteration Loops of loop Index; Flag stops it
	LetterStop    // a node outside loop Index stops it, in the iteration Loops of those around both

	// From a leader to its followers, who take them in order.
	LetterTake   // a request of the next step, at Loops; Flag says that it is speculative
	LetterGo     // run those as step Count of node Index
	LetterDefer  // a request that the leader's runner put off in the next step to settle, or with Flag, failed
	LetterSettle // the leader has its results of step Count
	LetterLast   // no later step has this request

	LetterLeft // the sender has left the instance for good

	// From a leader, before a step's Defer and Settle letters: task number Pass gave Count items as output Index.
	LetterGave

	// To the conductor, before a Done or a Fail: Numbers has four figures for each count that has risen.
	LetterCounts
	// Between any two: Body has a resource's name, of Index bytes, and the value that worker Pass set as version Count.
	LetterResource

	letterKinds
)

// Known reports whether this build understands the kind.
func (k LetterKind) Known() bool { return k > 0 && k < letterKinds }

// Letter is a message of the graph runtime.
type Letter struct {
	Kind              LetterKind
	Request           Handle
	Walk, Pass, Index uint32
	Loops             Indices
	Count             uint64
	Flag              bool
	Shard             Shard
	Numbers           []uint64
	Body              []byte
	Error             Error
	Traceparent       string // of LetterAdmit; empty for none
}

// Shard says that a letter's tensors are one of several parts.
type Shard struct {
	Part, Parts uint32
	Shapes      uint64 // a digest of the sender's whole shards, on which all parts must agree
}
