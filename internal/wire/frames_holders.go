package wire

import "strings"

// Explain asks why a send or a reservation waits. The Reply's Body is the text
// that giving it up would bring, and is empty if it does not wait.
type Explain struct {
	ID   uint64
	Send uint64
}

// MaxHolders bounds the list of a Holders frame.
const MaxHolders = 5

// Holders tells a peer who holds most of its bytes here, in place of the last such frame.
// A peer on another host is told who holds this worker's arena, where its passes land.
type Holders struct {
	Top []Holder `limit:"MaxHolders"`
}

// Holder is a HolderStatus as it travels between workers.
type Holder struct {
	Name    string
	Tensors int
	Bytes   int64
	Age     int64 // microseconds
}

// Title is the holder's name, and for a peer, the names of those who hold there.
func (h HolderStatus) Title() string {
	if len(h.OnPeer) == 0 {
		return h.Name
	}
	names := make([]string, len(h.OnPeer))
	for i, holder := range h.OnPeer {
		names[i] = holder.Name
	}
	return h.Name + ": " + strings.Join(names, ", ")
}
