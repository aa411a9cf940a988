package wire

// Frames with which workers find a place for a job.

// Survey asks for an Advert now, and for another whenever it changes.
type Survey struct {
	Round uint64
}

// Advert says what jobs a worker could take. It is a hint.
type Advert struct {
	Round             uint64 // of the latest Survey
	Labels, Mandatory []string
	Draining          bool
	Free              int           // of the worker's own limit
	Groups            []RunnerGroup `limit:"MaxAdvertised"` // its runners
	Graphs            []string      `limit:"MaxAdvertised"` // that are ready
	// Listening has the channels that had a consumer at that Survey, without labels.
	Listening []RunnerGroup `limit:"MaxAdvertised"`
	// Finishing replaces Draining in a worker's Advert to itself: it runs its own jobs, but no graph takes a request.
	Finishing bool
	Weights   []HeldWeights `limit:"MaxAdvertised"` // in the order of their hashes
	// Host is the same for the workers that can borrow each other's weights. It is empty if that is not known.
	Host string
}

// HeldWeights is weights that a worker's clients would get at once.
type HeldWeights struct {
	Hash  string
	Bytes int64
}

// MaxAdvertised bounds each list of an Advert.
const MaxAdvertised = 1024

// RunnerGroup is the runners of one worker that are alike. Its labels include the worker's.
type RunnerGroup struct {
	Channel           string
	Labels, Mandatory []string
	Free              int    // jobs that it could take, with the runners that may be started
	Trouble           string // why none can be, if there is none
	Warm              int    // those of Free that need no start
}

// HopLimit is how many workers may pass one offer on.
const HopLimit = 3

// JobOffer asks a worker to keep a place for an attempt. The input follows its acceptance, in a Ship.
type JobOffer struct {
	Attempt Attempt
	Demand  Demand
	Tried   []string `limit:"MaxAdvertised"` // the workers that have passed it on
	Keep    int64    // as in Job
	Run     string   // likewise
}

// JobAck answers a JobOffer.
type JobAck struct {
	Attempt Attempt
	Error   Error  // none if it is accepted; Full or NotFound if the Advert was out of date
	Next    string // a worker to try in its place
	Plain   bool   // it will wait in the channel itself, and not for a runner
	// Preparing says that the input must wait for a report that the job is Prepared.
	Preparing bool
}
