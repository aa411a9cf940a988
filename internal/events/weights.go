package events

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// RequestWeights begins the operation of a download, which Submit must end.
func (h *Hub) RequestWeights(op *Operation, now time.Time, d *Detail) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.begin(op, nil, wire.KindWeightsFailed)
	h.submit(op, occurrence{wire.KindWeightsRequested, now.UnixNano(), d})
}
