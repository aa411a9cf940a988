package wire

// Crowded tells a peer that one of this worker's channels is past its limits, so
// that the peer's senders wait, or that it no longer is.
type Crowded struct {
	Channel string
	Crowded bool
}

func (*Crowded) kind() kind { return 82 }
