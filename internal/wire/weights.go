package wire

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/tensor"
)

// Weights are a safetensors file, known by its SHA-256. To publish them, send the
// file's tensors, in its order, to the key WeightsPrefix + hash and nowhere else,
// with the file's header as the metadata WeightsHeader.
const (
	WeightsPrefix    = "sha256/"
	WeightsHeader    = "header"
	MaxWeightsHeader = 16 << 20 // bytes
)

// HashOfKey returns the hash in a key's name, if that is one for weights.
func HashOfKey(name string) (hash string, ok bool) { return strings.CutPrefix(name, WeightsPrefix) }

// CheckHash refuses anything but a SHA-256 as sha256sum prints it.
func CheckHash(hash string) error {
	if len(hash) != 2*sha256.Size || strings.Trim(hash, "0123456789abcdef") != "" {
		return Errorf(Invalid, "%.80q is not a SHA-256, which is 64 hexadecimal digits in lower case", hash)
	}
	return nil
}

// CheckWeightsHeader refuses a header that is too long to travel.
func CheckWeightsHeader(header string) error {
	if len(header) > MaxWeightsHeader {
		return Errorf(TooLarge, "a safetensors header of %d bytes is above the limit of %d for weights",
			len(header), MaxWeightsHeader)
	}
	return nil
}

// HashWeights returns the hash of the file that has the header, and the runs as its data.
func HashWeights(ctx context.Context, header string, runs [][]byte) (string, error) {
	const step = 1 << 20
	sum := sha256.New()
	sum.Write(tensor.Preamble(header))
	for _, run := range runs {
		for piece := range slices.Chunk(run, step) {
			if err := ctx.Err(); err != nil {
				return "", err
			}
			sum.Write(piece)
		}
	}
	return hex.EncodeToString(sum.Sum(nil)), nil
}

// CacheStatus describes a worker's weights. Sizes are those of the files.
type CacheStatus struct {
	BudgetBytes int64              `json:"budget_bytes"`
	UsedBytes   int64              `json:"used_bytes"` // by pulled copies, pulls in progress, and entries
	Caches      []NamedCacheStatus `json:"caches"`
	Weights     []WeightsStatus    `json:"weights"`
	Downloads   []DownloadStatus   `json:"downloads"`

	Pulls     uint64 `json:"pulls"`
	Borrows   uint64 `json:"borrows"`
	Evictions uint64 `json:"evictions"`
	Corrupt   uint64 `json:"corrupt"` // transfers and own copies that failed verification
	// Faults says what was wrong with the last few holders that were skipped, and copies that were removed.
	Faults []string `json:"faults"`
}

// WeightsStatus describes weights in a worker's own arena.
type WeightsStatus struct {
	Hash  string `json:"hash"`
	Bytes int64  `json:"bytes"`
	From  string `json:"from"` // the worker that they were pulled from; empty if they were put
	Held  bool   `json:"held"` // by a client or a peer
}

// DownloadStatus describes weights that are on their way.
type DownloadStatus struct {
	Hash       string `json:"hash"`
	State      string `json:"state"` // seeking, asking, reserving, pulling or verifying
	From       string `json:"from"`
	DoneBytes  int64  `json:"done_bytes"`
	TotalBytes int64  `json:"total_bytes"` // zero until it is known
	// Runners has the $TENSORFERRY_RUNNER of each client that waits for them.
	Runners []string `json:"runners"`
}
