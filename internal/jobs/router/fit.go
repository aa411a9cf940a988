package router

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Match is how well a worker meets a demand.
type Match uint8

// The matches, from the worst.
const (
	None       Match = iota
	NoConsumer       // the worker's labels match, and the job would wait in a channel that has no consumer
	Consumer         // the labels match, and the channel has a consumer
	Runner           // a runner group's labels match, or the worker has the graph
)

// Fit is what an advert says of a demand.
type Fit struct {
	Match      Match
	Group      int // its index in the advert, or -1
	Free, Warm int
	Refusal    string
}

// FitOf finds the group with most room. A worker that has any group for a channel
// gives that channel's jobs to nobody else.
func FitOf(a *wire.Advert, d *wire.Demand) Fit {
	fit, wanted, hasGroup := Fit{Group: -1}, selector(d), false
	for i := range a.Groups {
		group := &a.Groups[i]
		if group.Channel != d.Channel {
			continue
		}
		hasGroup = true
		if !wanted.Matches(label.Profile{Labels: group.Labels, Mandatory: group.Mandatory}) {
			continue
		}
		if fit.Match == None || fit.Refusal != "" || group.Trouble == "" && group.Free > fit.Free {
			fit = Fit{Runner, i, group.Free, group.Warm, group.Trouble}
		}
	}
	if !hasGroup && wanted.Matches(label.Profile{Labels: a.Labels, Mandatory: a.Mandatory}) {
		switch consumers := indexOf(a.Listening, d.Channel); {
		case slices.Contains(a.Graphs, d.Graph):
			fit = Fit{Runner, -1, a.Free, a.Free, ""}
		case len(d.SecretNames) > 0: // a plain consumer has no way to get them
		case consumers >= 0:
			fit = Fit{Consumer, -1, a.Listening[consumers].Free, a.Listening[consumers].Free, ""}
		case d.Graph == "":
			fit = Fit{NoConsumer, -1, a.Free, 0, ""}
		}
	}
	fit.Free, fit.Warm = min(fit.Free, a.Free), min(fit.Warm, a.Free)
	if a.Draining || a.Finishing && d.Graph != "" {
		fit.Refusal = "it is draining"
	}
	return fit
}

// indexOf returns the position of a channel's first group, or -1.
func indexOf(groups []wire.RunnerGroup, channel string) int {
	return slices.IndexFunc(groups, func(g wire.RunnerGroup) bool { return g.Channel == channel })
}

func selector(d *wire.Demand) label.Selector {
	return label.Selector{Sets: d.Labels, Exclude: d.Exclude}
}

// Check refuses a malformed demand.
func Check(d *wire.Demand) error {
	what := "channel"
	if (d.Channel == "") == (d.Graph == "") {
		return wire.Errorf(wire.Invalid, "a job needs either a channel or a graph")
	} else if d.Channel == wire.GraphJobs {
		return wire.Errorf(wire.Invalid, "channel %q is the worker's own", d.Channel)
	} else if d.Graph != "" {
		what = "graph"
	}
	return cmp.Or(wire.CheckName(what, d.Channel+d.Graph), selector(d).Check(), checkWeights(d.Weights))
}

func checkWeights(hashes []string) error {
	if len(hashes) > wire.MaxJobWeights {
		return wire.Errorf(wire.TooLarge,
			"a job names %d weights, above the limit of %d", len(hashes), wire.MaxJobWeights)
	}
	for i, hash := range hashes {
		if err := wire.CheckHash(hash); err != nil {
			return err
		}
		if slices.Contains(hashes[:i], hash) {
			return wire.Errorf(wire.Invalid, "a job names weights %s twice", hash)
		}
	}
	return nil
}

// CheckOrder refuses a malformed job.
func CheckOrder(order *wire.Job) error {
	if order.Attempts > maxAttempts {
		return wire.Errorf(wire.TooLarge, "%d attempts at a job are above the limit of %d", order.Attempts, maxAttempts)
	}
	if len(order.Secrets) > 0 && order.Demand.Graph != "" {
		return wire.Errorf(wire.Invalid, "a job for a graph cannot have secrets, since no single runner takes it")
	}
	return cmp.Or(Check(&order.Demand), CheckRun(order.Run), wire.CheckSecrets(order.Secrets))
}

// CheckRun refuses a malformed id of a run. A job need not have one.
func CheckRun(run string) error {
	if run == "" {
		return nil
	}
	return wire.CheckName("run", run)
}

// Key returns a string that is the same for equal demands.
func Key(d *wire.Demand) string { return fmt.Sprintf("%q", *d) }

func describe(d *wire.Demand) string {
	if d.Graph != "" {
		return fmt.Sprintf("graph %q with %v", d.Graph, selector(d))
	}
	return fmt.Sprintf("channel %q with %v", d.Channel, selector(d))
}

// AnswerOffer accepts or refuses an offer. It checks the fit again, since this worker's advert was
// only a hint. If it does not accept, it names a worker that might.
func (r *Router) AnswerOffer(own *wire.Advert, offer *wire.JobOffer) (Fit, *wire.JobAck) {
	fit, ack := FitOf(own, &offer.Demand), &wire.JobAck{Attempt: offer.Attempt}
	switch {
	case slices.Contains(offer.Tried, r.self.name):
		ack.Error = wire.Errorf(wire.Unavailable, "it has passed the job on already")
		return fit, ack
	case len(offer.Tried) >= wire.HopLimit:
		ack.Error = wire.Errorf(wire.Unavailable, "%s", hopLimit(offer.Tried))
		return fit, ack
	case fit.Match == None:
		ack.Error = wire.Errorf(wire.NotFound, "nothing matches there")
	case fit.Refusal != "":
		ack.Error = wire.Errorf(wire.Unavailable, "%s", fit.Refusal)
	case fit.Free == 0:
		ack.Error = wire.Errorf(wire.Full, "it is full")
	default:
		ack.Plain = fit.Match < Runner
		ack.Preparing = len(offer.Demand.Weights) > 0
		return fit, ack
	}
	untried := func(p *place) bool { return p != r.self && !slices.Contains(offer.Tried, p.name) }
	if next := r.choose(&offer.Demand, r.neededMatch(&offer.Demand), untried); next != nil {
		ack.Next = next.name
	}
	return fit, ack
}
