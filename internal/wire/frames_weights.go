package wire

// Weights asks for a safetensors file by its hash. A client is answered by
// Deliver or Reply, and a peer by GrantWeights.
type Weights struct {
	ID     uint64
	Hash   string
	Runner string // the client's $TENSORFERRY_RUNNER
}

// SeekWeights asks a peer whether it has some weights.
type SeekWeights struct {
	ID   uint64
	Hash string
}

// Stock is how close a worker is to having some weights.
type Stock uint8

// The stocks. Only a peer on the same host is told of the middle two.
const (
	StockNone    Stock = iota
	StockSeeking       // it is looking for them too
	StockPulling       // it is pulling them from another host
	StockHeld
)

// HaveWeights answers SeekWeights.
type HaveWeights struct {
	ID    uint64
	Hash  string
	Stock Stock
}

// GrantWeights answers a peer's Weights, with an error or with the file.
type GrantWeights struct {
	ID     uint64
	Hash   string
	Error  Error
	Pass   Delivery
	Header string
}

// WeightsProgress tells a peer how far the download that it waits for has come.
// It is repeated even without news, as a sign of life.
type WeightsProgress struct {
	ID          uint64
	Hash        string
	Done, Total int64
}

// DoubtWeights tells a peer that what it granted was corrupt, so that it checks its own copy.
type DoubtWeights struct {
	Hash string
}
