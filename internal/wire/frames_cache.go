package wire

// MaxCacheKey is the length of the longest key of a cache.
const MaxCacheKey = 255

// CacheVerb says what a CacheCall asks for.
type CacheVerb uint8

// The verbs, and how a client is answered.
const (
	CacheMatch   CacheVerb = iota + 1 // the Reply counts the leading keys that are present
	CacheMissing                      // the Reply's body has a byte for each key: 1 if this host lacks it
	CacheGet                          // a Deliver has the leading entries, or a Reply says that there are none
	CacheClear                        // the Reply counts the entries that this host had
)

// CacheCall asks something of a cache. A peer is answered with CacheGrant for CacheGet, and otherwise with CacheHave.
type CacheCall struct {
	ID    uint64
	Cache string
	Verb  CacheVerb
	Keys  [][]byte
	Most  int64 // from a peer on another host: the bytes that it can take
}

// CachePut is enclosed in a pass whose tensors are named "N/name", where N counts the entries from 0.
type CachePut struct {
	Cache string
	Keys  [][]byte // head first
	Sent  []byte   // a byte for each key: 1 if the pass has its entry. The others count as used.
}

// CacheHave says what a worker has.
type CacheHave struct {
	ID      uint64
	Cache   string
	Known   bool   // the worker has a cache of this name
	Present []byte // a byte for each key: 1 if it has the entry
	Cleared int
}

// CacheGrant gives a peer the leading entries that it asked for. A peer on this host gets a pass for
// each. One on another host gets them as one pass, with names as in CachePut.
type CacheGrant struct {
	ID     uint64
	Passes []Delivery
}

// CheckCacheKeys refuses a cache's name or keys that could not be stored.
func CheckCacheKeys(cache string, keys [][]byte) error {
	if len(keys) > MaxPasses {
		return Errorf(TooLarge, "%d keys in one call are above the limit of %d", len(keys), MaxPasses)
	}
	for i, key := range keys {
		if len(key) == 0 || len(key) > MaxCacheKey {
			return Errorf(Invalid, "key %d has %d bytes; it must have from 1 to %d", i, len(key), MaxCacheKey)
		}
	}
	return CheckName("cache", cache)
}

// NamedCacheStatus describes one worker's part of a cache.
type NamedCacheStatus struct {
	Name        string `json:"name"`
	Entries     int    `json:"entries"` // in memory, on disk or both
	Bytes       int64  `json:"bytes"`   // in memory
	DiskEntries int    `json:"disk_entries"`
	DiskBytes   int64  `json:"disk_bytes"`

	Hits      uint64 `json:"hits"`      // entries that the worker's clients got
	Misses    uint64 `json:"misses"`    // keys that they matched or asked for in vain
	Evictions uint64 `json:"evictions"` // from memory
}
