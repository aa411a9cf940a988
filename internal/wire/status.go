package wire

// The states of a worker.
const (
	StateBooting   = "booting"
	StateAvailable = "available"
	StateDraining  = "draining"
	StateFaulted   = "faulted"
	StateStopped   = "stopped"
)

// Status is what a worker says about itself. Until it has been available, it
// says nothing of its device and arena.
type Status struct {
	Name       string `json:"name"`
	PID        int    `json:"pid"`
	State      string `json:"state"` // "available" once it serves
	Generation string `json:"generation"`

	Missing       []string `json:"missing,omitempty"` // while it boots, the readiness facts still to come
	Fault         string   `json:"fault,omitempty"`   // why it is faulted
	UptimeSeconds float64  `json:"uptime_seconds"`
	HTTP          string   `json:"http,omitempty"` // the address of its metrics and probes

	Device DeviceStatus `json:"device"`
	Arena  ArenaStatus  `json:"arena"`
	Events EventsStatus `json:"events"`

	// Tensors counts live descriptors, those of peers' tensors included.
	Tensors      int    `json:"tensors"`
	PassesStaged uint64 `json:"passes_staged"`
	BytesStaged  uint64 `json:"bytes_staged"`
	DeviceSyncs  uint64 `json:"device_syncs"`
	DeviceCopies uint64 `json:"device_copies"`
	WaitingSends int    `json:"waiting_sends"` // for a channel's limit or for space
	Clients      int    `json:"clients"`

	// These count what this worker's clients received or fetched, whoever sent it.
	PassesDelivered uint64 `json:"passes_delivered"`
	BytesDelivered  uint64 `json:"bytes_delivered"`
	Redeliveries    uint64 `json:"redeliveries"`

	BytesPulled uint64      `json:"bytes_pulled"` // that came from other hosts
	LinksLost   uint64      `json:"links_lost"`   // to peers that were not draining
	Pool        *PoolStatus `json:"pool,omitempty"`

	// Latencies go to the metrics, and do not travel.
	Latencies Latencies `json:"-"`

	Peers           []string        `json:"peers"`
	Holders         []HolderStatus  `json:"holders"`
	Channels        []ChannelStatus `json:"channels"`
	Keys            []KeyStatus     `json:"keys"`
	Graphs          []GraphStatus   `json:"graphs"`
	Labels          []string        `json:"labels"`
	MandatoryLabels []string        `json:"mandatory_labels"`
	Jobs            JobsStatus      `json:"jobs"`
	Runners         []RunnerStatus  `json:"runners"`
	Cache           CacheStatus     `json:"cache"`

	// Warnings names every slow path that the worker is on.
	Warnings []string `json:"warnings"`
}

// DeviceStatus describes a worker's device.
type DeviceStatus struct {
	Kind          string `json:"kind"` // "cpu" or "cuda"
	Name          string `json:"name"`
	UUID          string `json:"uuid,omitempty"`
	MemoryBytes   int64  `json:"memory_bytes,omitempty"`
	Driver        string `json:"driver,omitempty"`
	PCIe          string `json:"pcie,omitempty"`
	MaxPCIe       string `json:"max_pcie,omitempty"`
	CopyPath      string `json:"copy_path"`
	Fallback      string `json:"fallback,omitempty"` // why "auto" chose CPU mode
	PinnedBytes   int64  `json:"pinned_bytes"`
	UnpinnedBytes int64  `json:"unpinned_bytes"`
	Imports       int    `json:"imports"`             // clients' device allocations that are open
	NUMANode      *int   `json:"numa_node,omitempty"` // the GPU's, if it is known

	OffNodeBytes int64 `json:"off_node_bytes,omitempty"` // of the arena, on another NUMA node than the GPU

	// PassesByPath counts a GPU's passes by how they were copied.
	PassesByPath map[string]uint64 `json:"passes_by_path,omitempty"`
}

// ArenaStatus describes a worker's shared memory.
type ArenaStatus struct {
	LimitBytes       int64 `json:"limit_bytes"`    // what it may grow to
	CapacityBytes    int64 `json:"capacity_bytes"` // its segments now
	UsedBytes        int64 `json:"used_bytes"`     // tensors and reservations, with padding
	LentBytes        int64 `json:"lent_bytes"`     // lent to clients ahead of need
	LargestFreeBytes int64 `json:"largest_free_bytes"`
	SpilledBytes     int64 `json:"spilled_bytes"` // in files, beside used_bytes
	Segments         int   `json:"segments"`
}

// HolderStatus says how much one holder keeps alive. Holders may share bytes.
type HolderStatus struct {
	Name       string  `json:"name"`
	Tensors    int     `json:"tensors"`
	Bytes      int64   `json:"bytes"`
	AgeSeconds float64 `json:"age_seconds"` // of its oldest hold

	// OnPeer is set for a peer: those of its own holders that have most.
	OnPeer []HolderStatus `json:"on_peer,omitempty"`
}

// ChannelStatus describes a channel.
type ChannelStatus struct {
	Name             string  `json:"name"`
	Depth            int     `json:"depth"`      // passes that wait for a consumer
	Bytes            int64   `json:"bytes"`      // of those passes
	Unfinished       int     `json:"unfinished"` // passes that consumers have
	Consumers        int     `json:"consumers"`  // clients that wait on it or have one of its passes
	OldestAgeSeconds float64 `json:"oldest_age_seconds"`
}

// KeyStatus describes a published pass.
type KeyStatus struct {
	Name       string  `json:"name"`
	Tensors    int     `json:"tensors"`
	Bytes      int64   `json:"bytes"`
	AgeSeconds float64 `json:"age_seconds"`
}

// GraphStatus describes a graph, as one of its workers sees it.
type GraphStatus struct {
	Name    string   `json:"name"`
	Workers []string `json:"workers"`
	Ready   bool     `json:"ready"`   // every node has a replica that can take a request
	Missing []string `json:"missing"` // the workers and runners that are not there

	// Linking says that some of what is missing may only be late: a worker, a link or a replacement.
	Linking bool `json:"linking,omitempty"`

	// The requests that this worker conducts.
	Active int `json:"active"`
	Queued int `json:"queued"`

	Handles     int    `json:"handles"`      // requests that have state here, whoever conducts them
	ParkedPlans int    `json:"parked_plans"` // messages that wait for their tensors to be staged, or for their turn
	Steps       uint64 `json:"steps"`
	Speculated  uint64 `json:"speculated"` // tasks built ahead of their inputs,
	Discarded   uint64 `json:"discarded"`  // and those of them that were not used

	Requests []RequestStatus `json:"requests"` // the oldest
}

// RequestStatus says what a request waits for at one worker.
type RequestStatus struct {
	ID         string   `json:"id"`
	AgeSeconds float64  `json:"age_seconds"`
	Waiting    []string `json:"waiting"`
	// Usage has this worker's counts, and at the request's conductor also those that the others have reported.
	Usage
}

// PoolStatus describes a worker's membership of a pool.
type PoolStatus struct {
	Address     string   `json:"address"`
	Labels      []string `json:"labels"`
	Coordinator string   `json:"coordinator"` // empty while none is reached
	Members     []string `json:"members"`
	WorkersLost uint64   `json:"workers_lost"`
	// Pending says, by graph, why it has not been deployed yet.
	Pending map[string][]string `json:"pending"`
	Links   []LinkStatus        `json:"links"`         // to workers on other hosts
	UCX     *UCXStatus          `json:"ucx,omitempty"` // nil unless that is its transport
}

// LinkStatus says how tensors travel between a worker and a peer on another host.
type LinkStatus struct {
	Peer      string `json:"peer"`
	Transport string `json:"transport"` // "tls", "ucx", or "tcp" for plain data
	Device    string `json:"device"`    // at this end
}

// UCXStatus describes a worker's use of UCX.
type UCXStatus struct {
	Version string `json:"version"`
	Devices string `json:"devices"`
	RDMA    bool   `json:"rdma"` // otherwise it uses TCP
}
