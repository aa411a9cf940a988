package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

type role string

const (
	workerRole      role = "worker"
	producerRole    role = "producer"
	consumerRole    role = "consumer"
	graphRole       role = "graph-runner"
	jobsRole        role = "job-runner"
	pythonRole      role = "python-client" // it produces and consumes
	supervisedRole  role = "supervised-runner"
	coordinatorRole role = "coordinator"
	linkRole        role = "link" // between two hosts
)

// site is a worker. One that is not killable is only ever stopped, so that what it leaks adds up.
type site struct {
	name             string
	spills, killable bool
	host             int  // if there are several
	python           bool // its supervised runner is, if the soak has Python
}

var sites = []site{
	{name: "a", host: 0, python: true},
	{name: "b", host: 1, spills: true},
	{name: "c", host: 0, killable: true},
	{name: "d", host: 2, spills: true, killable: true, python: true},
}

const (
	poolHosts       = 3
	coordinatorHost = 2 // so that a link can part either steady worker from it
)

// layout says which parts a soak has.
type layout struct{ pool, python bool }

// clients returns those that each worker has.
func (l layout) clients() []role {
	all := []role{producerRole, consumerRole, consumerRole, graphRole, jobsRole, supervisedRole}
	if l.python {
		all = append(all, pythonRole)
	}
	return all
}

func (l layout) hostOf(worker string) int {
	i := slices.IndexFunc(sites, func(s site) bool { return s.name == worker })
	if !l.pool || i < 0 {
		return 0
	}
	return sites[i].host
}

// apart reports whether two workers are on different hosts.
func (l layout) apart(one, other string) bool { return l.hostOf(one) != l.hostOf(other) }

// processID names a process. Its number is unique in a soak, among those of its role.
type processID struct {
	Role   role
	Worker string
	Number uint64
}

func (l processID) String() string { return fmt.Sprintf("%s-%s%d", l.Role, l.Worker, l.Number) }

func (l processID) is(r role, worker string) bool { return l.Role == r && l.Worker == worker }

func (l processID) consumes(worker string) bool {
	return l.is(consumerRole, worker) || l.is(pythonRole, worker)
}

// part is a place in the soak: a link, or one that a process after another fills.
type part struct {
	role role
	site site
	ends [2]int // the hosts of a link
}

func (l layout) parts() (parts []part) {
	if l.pool {
		parts = append(parts, part{role: coordinatorRole})
		for host := range poolHosts {
			parts = append(parts, part{role: linkRole, ends: [2]int{host, (host + 1) % poolHosts}})
		}
	}
	for _, s := range sites {
		parts = append(parts, part{role: workerRole, site: s})
		for _, role := range l.clients() {
			parts = append(parts, part{role: role, site: s})
		}
	}
	return parts
}

type faultKind string

const (
	// Of a process.
	kill    faultKind = "kill"    // SIGKILL, and later a new process
	stop    faultKind = "stop"    // SIGSTOP, and later SIGCONT
	hang    faultKind = "hang"    // SIGSTOP, and later SIGKILL and a new process
	restart faultKind = "restart" // SIGTERM, and later a new process

	// Of a link.
	cut    faultKind = "cut"     // it loses every packet
	oneWay faultKind = "one-way" // it loses those of one direction
	slow   faultKind = "slow"    // it carries slowRate
	reset  faultKind = "reset"   // its TCP connections are aborted
)

func (r role) faultKinds() []faultKind {
	if r == linkRole {
		return []faultKind{cut, oneWay, slow, reset}
	}
	return []faultKind{kill, stop, hang, restart}
}

// fault happens to a part, at a time after the start of its round.
type fault struct {
	kind      faultKind
	at, lasts time.Duration
	reversed  bool // it begins at a link's second end
}

const (
	meanGap = 240 * time.Millisecond
	// peerTimeout is short enough that some faults of a link end it, and long enough that others do not.
	peerTimeout = 2 * time.Second
)

func (k faultKind) longest() time.Duration {
	switch k {
	case stop, hang:
		return 2 * time.Second
	case cut, oneWay, slow:
		return 2 * peerTimeout
	}
	return 500 * time.Millisecond
}

// planner draws faults from its seed alone. It goes through a shuffled list of every kind
// for every role, so that a short soak has them all too.
type planner struct {
	random           *rand.Rand
	parts            []part
	classes, pending []faultClass
}

type faultClass struct {
	role role
	kind faultKind
}

func newPlanner(seed uint64, parts []part) *planner {
	p := &planner{random: rand.New(rand.NewPCG(seed, 0)), parts: parts}
	for _, part := range parts {
		for _, kind := range part.role.faultKinds() {
			if class := (faultClass{part.role, kind}); !slices.Contains(p.classes, class) {
				p.classes = append(p.classes, class)
			}
		}
	}
	return p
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
			lasts := min(time.Duration(p.random.Int64N(int64(c.kind.longest()))), length-at)
			faults[i] = append(faults[i], fault{c.kind, at, lasts, p.random.IntN(2) == 0})
			free[i] = at + lasts
			p.pending = p.pending[1:]
			break
		}
	}
	return faults
}

func (p *planner) nextClass() faultClass {
	if len(p.pending) == 0 {
		for _, i := range p.random.Perm(len(p.classes)) {
			p.pending = append(p.pending, p.classes[i])
		}
	}
	return p.pending[0]
}

func (c faultClass) fits(p part) bool {
	return p.role == c.role && (p.role != workerRole || p.site.killable || c.kind == stop)
}
