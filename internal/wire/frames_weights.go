package wire

// weightFrames have the kinds from 60 to 69.
var weightFrames []func() Frame

// CacheStatus describes a worker's cached weights.
type CacheStatus struct {
	Downloads []DownloadStatus `json:"downloads"`
}

// DownloadStatus describes weights that are on their way.
type DownloadStatus struct {
	Hash       string `json:"hash"`
	DoneBytes  int64  `json:"done_bytes"`
	TotalBytes int64  `json:"total_bytes"`
	// Runners has the $TENSORFERRY_RUNNER of each client that waits for them.
	Runners []string `json:"runners"`
}
