package soak

import (
	"fmt"
	"math/rand/v2"
	"time"
)

type role string

const (
	workerRole   role = "worker"
	producerRole role = "producer"
	consumerRole role = "consumer"
	graphRole    role = "graph-runner"
	jobsRole     role = "job-runner"
)

// site is a worker. One that is not killable is only ever stopped, so that what it leaks adds up.
type site struct {
	name             string
	spills, killable bool
}

var sites = []site{{"a", false, false}, {"b", true, false}, {"c", false, true}, {"d", true, true}}

// clients is what each worker has.
var clients = []role{producerRole, consumerRole, consumerRole, graphRole, jobsRole}

var roles = append([]role{workerRole}, clients...)

// processID names a process. Its number is unique in a soak.
type processID struct {
	Role   role
	Worker string
	Number uint64
}

func (l processID) String() string { return fmt.Sprintf("%s-%s%d", l.Role, l.Worker, l.Number) }

// part is a place in the soak, which one process after another fills.
type part struct {
	role role
	site site
}

func allParts() (parts []part) {
	for _, s := range sites {
		for _, role := range roles {
			parts = append(parts, part{role, s})
		}
	}
	return parts
}

type faultKind string

const (
	kill    faultKind = "kill"    // SIGKILL, and later a new process
	stop    faultKind = "stop"    // SIGSTOP, and later SIGCONT
	hang    faultKind = "hang"    // SIGSTOP, and later SIGKILL and a new process
	restart faultKind = "restart" // SIGTERM, and later a new process
)

// fault happens to a part, at a time after the start of its round.
type fault struct {
	kind      faultKind
	at, lasts time.Duration
}

const (
	meanGap     = 400 * time.Millisecond
	longestStop = 2 * time.Second
	longestDown = 500 * time.Millisecond
)

// planner draws faults from its seed alone. It goes through a shuffled list of every kind
// for every role, so that a short soak has them all too.
type planner struct {
	random  *rand.Rand
	parts   []part
	pending []faultClass
}

type faultClass struct {
	role role
	kind faultKind
}

func newPlanner(seed uint64, parts []part) *planner {
	return &planner{random: rand.New(rand.NewPCG(seed, 0)), parts: parts}
}

// round returns the faults of each part, in order. One part's do not overlap, and all end within the round.
func (p *planner) round(length time.Duration) [][]fault {
	faults, free := make([][]fault, len(p.parts)), make([]time.Duration, len(p.parts))
	gap := func() time.Duration { return time.Duration(p.random.ExpFloat64() * float64(meanGap)) }
	for at := gap(); at < length; at += gap() {
		c := p.nextClass()
		for _, i := range p.random.Perm(len(p.parts)) {
			if !c.fits(p.parts[i]) || free[i] > at {
				continue
			}
			longest := longestDown
			if c.kind == stop || c.kind == hang {
				longest = longestStop
			}
			f := fault{c.kind, at, min(time.Duration(p.random.Int64N(int64(longest))), length-at)}
			faults[i] = append(faults[i], f)
			free[i] = at + f.lasts
			p.pending = p.pending[1:]
			break
		}
	}
	return faults
}

func (p *planner) nextClass() faultClass {
	if len(p.pending) == 0 {
		for _, role := range roles {
			for _, kind := range []faultKind{kill, stop, hang, restart} {
				p.pending = append(p.pending, faultClass{role, kind})
			}
		}
		p.random.Shuffle(len(p.pending), func(i, j int) { p.pending[i], p.pending[j] = p.pending[j], p.pending[i] })
	}
	return p.pending[0]
}

func (c faultClass) fits(p part) bool {
	return p.role == c.role && (p.role != workerRole || p.site.killable || c.kind == stop)
}
