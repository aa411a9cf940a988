package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxRunners          = 256
	maxProcesses        = 1024
	defaultIdle         = 5 * time.Minute
	defaultStartTimeout = 10 * time.Minute
)

// Runner is a command that a worker may start. It runs either the jobs of a
// Channel, or Nodes of the graphs that place them on the worker.
type Runner struct {
	Name    string
	Command []string
	Dir     string   // empty for the worker's
	Env     []string // as NAME=VALUE, beside the worker's

	Channel string
	Nodes   []string
	Graph   string // with Nodes: the only one that it serves, if not empty

	Labels, MandatoryLabels []string

	Concurrency int           // jobs of one process: 1 by default
	Min, Max    int           // processes: from 0 to 1 by default
	Idle        time.Duration // after which one is stopped: 5 minutes by default
	// StartTimeout is how long one may take to serve, beside downloads: 10 minutes by default.
	StartTimeout time.Duration
}

// WithDefaults fills in what a runner leaves out.
func WithDefaults(s Runner) Runner {
	s.Concurrency = cmp.Or(s.Concurrency, 1)
	s.Max = cmp.Or(s.Max, max(s.Min, 1))
	s.Idle = cmp.Or(s.Idle, defaultIdle)
	s.StartTimeout = cmp.Or(s.StartTimeout, defaultStartTimeout)
	return s
}

// Check refuses a runner that could not work, or that repeats the name of an earlier one.
func (s Runner) Check(earlier []Runner) error {
	why := ""
	d := WithDefaults(s)
	switch {
	case wire.CheckWorkerName(s.Name) != nil:
		why = "it needs a name of up to 64 letters, digits, '.', '_' and '-'"
	case slices.ContainsFunc(earlier, func(other Runner) bool { return other.Name == s.Name }):
		why = "another has that name"
	case len(earlier) >= maxRunners:
		why = fmt.Sprintf("a worker has at most %d", maxRunners)
	case len(s.Command) == 0 || s.Command[0] == "":
		why = "it has no command"
	case (s.Channel == "") == (len(s.Nodes) == 0):
		why = `it needs either a "channel", or the "nodes" of a graph`
	case s.Channel != "" && s.Graph != "":
		why = `"graph" goes with "nodes", not with a channel`
	case s.Channel == "" && (s.Concurrency != 0 || s.Min != 0 || s.Idle != 0):
		why = `"concurrency", "min" and "idle" go with a channel; a runner of nodes lasts as long as its graph`
	case d.Min < 0 || d.Min > d.Max || d.Max > maxProcesses || d.Concurrency < 0 || d.Concurrency > 1<<16 ||
		d.Idle < 0 || d.StartTimeout < 0:
		why = fmt.Sprintf(`"min" must be from 0 to "max", "max" at most %d, and "concurrency" from 1 to 65536`,
			maxProcesses)
	case slices.ContainsFunc(s.Env, func(entry string) bool { return strings.IndexByte(entry, '=') < 1 }):
		why = "an entry of its environment has no name"
	default:
		profile := label.Profile{}.With(label.Profile{Labels: s.Labels, Mandatory: s.MandatoryLabels})
		err := cmp.Or(wire.CheckName("channel", cmp.Or(s.Channel, "none")), profile.Check(), label.Check(s.Nodes))
		if err == nil {
			return nil
		}
		why = err.Error()
	}
	return wire.Errorf(wire.Invalid, "runner %.80q: %s", s.Name, why)
}
