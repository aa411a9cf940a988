package wire

// OpenQueue makes a queue, which lasts as long as the connection. The Reply's body is its name.
type OpenQueue struct {
	ID       uint64
	Capacity int // zero for no limit
	Joinable bool
}

// QueueCall asks something of a queue. It is answered with a Reply, unless its ID is zero.
type QueueCall struct {
	ID    uint64
	Queue string
	Verb  QueueVerb
	Slot  string
}

// QueueVerb says what a QueueCall asks for.
type QueueVerb uint8

// The verbs.
const (
	QueueSize     QueueVerb = iota + 1 // the Reply's count is the number of items
	QueueReserve                       // waits for room, and keeps it for the pass whose metadata names the slot
	QueueGiveBack                      // frees a slot that no pass has used
	QueueTaskDone
	QueueJoin // waits until no task is unfinished
	QueueExit // names no queue, and says that the connection's EOF will not be a crash
)
