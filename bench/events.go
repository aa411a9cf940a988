package bench

import (
	"context"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// eventCost compares all that a worker does for the events of a pass, their
// publication included, with the time of a decode pass from end to end.
func (b *bench) eventCost(ctx context.Context, pace pace) ([]Check, error) {
	decode, err := b.small("decode")
	if err != nil {
		return nil, err
	}
	hub := events.New(1)
	defer hub.Close(nil)
	rates, _, err := follow(ctx, pace, decode, b.e2e, b.e2e.rotate, func(context.Context) (int, error) {
		const passes = 32 // about as many as one publication takes at that rate
		for range passes {
			op, now := new(events.Operation), time.Now()
			hub.Receive(op, events.Pass{Client: "producer", Destinations: 1}, now)
			for _, kind := range []wire.EventKind{wire.KindRequestAdmitted, wire.KindRequestExecutionStarted, wire.KindRequestCompleted} {
				hub.Submit(op, kind, now, nil)
			}
		}
		hub.Status()
		return passes, nil
	})
	if err != nil {
		return nil, err
	}
	whole, part := 1e6/rates[0].median(), 1e6/rates[1].median()
	return []Check{atMost("events of a pass / e2e decode", part/whole, 0.03, fmt.Sprintf("%.2f us, %.0f us", part, whole))}, nil
}
