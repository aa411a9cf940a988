package soak

import (
	"context"
	"time"

	"github.com/tensorferry/tensorferry/client"
)

const inbox = "inbox"

func (a *actor) consume(ctx context.Context, c *client.Client) error {
	for {
		passes, err := c.RecvMany(ctx, inbox, 1+a.below(4))
		if err != nil {
			return err
		}
		for _, p := range passes {
			a.take(p)
		}
	}
}

// take ends a pass in one of the ways that there are. Each fails only if the worker has gone.
func (a *actor) take(p *client.Pass) {
	id := p.Metadata()[idKey]
	tell := func(event event) { a.record(entry{Event: event, ID: id, To: a.Worker, Redelivered: p.Redelivered()}) }
	tell(received)
	v := a.lookAt(id, p)
	switch n := a.below(100); {
	case n < 2:
		tell(requeued)
		_ = p.Requeue()
	case n < 4:
		tell(failed)
		_ = p.Fail("the consumer felt like it")
	case n < 50: // it stays unfinished while it is kept, for a fault to find
		v.release = func() {
			tell(finished)
			_ = p.Close()
		}
		a.keep(v, time.Second)
		return
	default:
		tell(finished)
		_ = p.Finish()
	}
	if p.Len() > 1 && a.oneIn(2) {
		a.check("before release", id, v.tensors, 0)
		_, v.released = p.Release(v.tensors[0].Name), 1
	}
	a.keep(v, longestHold)
}
