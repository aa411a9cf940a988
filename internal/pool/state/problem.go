package state

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/placer"
)

// Links are compared by how long a pass of passBytes takes. What has not been measured is assumed.
const (
	passBytes        = 1 << 20
	assumedSpeed     = 125e6 // bytes a second
	assumedRoundTrip = 1e-3  // seconds
)

// problem is a graph's stages and the pool's workers, as the placer takes them.
type problem struct {
	placer.Problem
	names    []string // of the workers
	promised []int64  // by memory

	workers, hosts, memories, nodes numbering
	links                           map[[2]int]link // by hostPair
}

// link has the worst figures of the edges between two hosts. One that nobody has measured is zero.
type link struct{ speed, roundTrip float64 }

// numbering gives each name the next number.
type numbering map[string]int

func (n numbering) of(name string) int {
	if _, known := n[name]; !known {
		n[name] = len(n)
	}
	return n[name]
}

// problem needs stages for which enough workers match. before has those of earlier instances, latest first.
func (s *State) problem(graph string, stages, before []Stage) *problem {
	p := &problem{
		workers: numbering{}, hosts: numbering{}, memories: numbering{}, nodes: numbering{},
		names: slices.Collect(maps.Keys(s.Workers)), links: make(map[[2]int]link),
	}
	p.Held, p.Link = make(map[placer.Holding]int64), p.linkTime
	for _, stage := range stages {
		p.names = append(p.names, stage.Workers...)
	}
	slices.Sort(p.names)
	p.names = slices.Compact(p.names)
	for _, name := range p.names {
		p.addWorker(name, cmp.Or(s.Profiles[name], &Profile{MemoryID: s.Memories[name]}))
	}
	for _, edge := range s.Edges {
		p.addLink(edge)
	}
	for name, instance := range s.Instances {
		p.addPromises(instance, name == graph, s.Profiles)
		if name != graph {
			p.addLoad(instance)
		}
	}
	for memory, promised := range p.promised {
		p.Free[memory] = max(p.Free[memory]-promised, 0)
	}
	workers := able(stages, s.Workers)
	for i := range stages {
		p.addStage(&stages[i], stages[i].candidates(graph, workers), before)
	}
	for i, stage := range stages {
		for _, other := range stage.Feeds {
			p.addNeighbour(i, other)
			p.addNeighbour(other, i)
		}
	}
	return p
}

// addWorker gives workers that share a memory the most that any of them offers. The
// others have started later, and have not counted what runners had taken by then.
func (p *problem) addWorker(name string, profile *Profile) {
	own := "worker " + name
	host, memory := p.hosts.of(cmp.Or(profile.Host, own)), p.memories.of(cmp.Or(profile.MemoryID, own))
	if memory == len(p.Free) {
		p.Free = append(p.Free, 0)
		p.promised = append(p.promised, 0)
	}
	p.Free[memory] = max(p.Free[memory], profile.OfferedBytes)
	p.workers[name] = len(p.Workers)
	p.Workers = append(p.Workers, placer.Worker{Host: host, Memory: memory})
}

func hostPair(a, b int) [2]int { return [2]int{min(a, b), max(a, b)} }

func (p *problem) addLink(edge *Edge) {
	from, knowsFrom := p.workers[edge.From]
	to, knowsTo := p.workers[edge.To]
	if !knowsFrom || !knowsTo {
		return
	}
	pair := hostPair(p.Workers[from].Host, p.Workers[to].Host)
	link := p.links[pair]
	if edge.BytesPerSecond > 0 {
		link.speed = min(cmp.Or(link.speed, edge.BytesPerSecond), edge.BytesPerSecond)
	}
	link.roundTrip = max(link.roundTrip, edge.LatencySeconds)
	p.links[pair] = link
}

func (p *problem) linkTime(a, b int) time.Duration {
	link := p.links[hostPair(a, b)]
	seconds := passBytes/max(cmp.Or(link.speed, assumedSpeed), 1) + cmp.Or(link.roundTrip, assumedRoundTrip)/2
	return time.Duration(min(seconds, time.Hour.Seconds()) * float64(time.Second))
}

// addPromises counts a graph's memory. A node counts once on a worker, at its largest in any instance.
// The graph that is being placed may use its own again, and gives up an instance that was never deployed.
// It also gives up what it has on the workers that labels have chosen, and that are gone and so offer nothing.
func (p *problem) addPromises(graph *Instance, own bool, profiles map[string]*Profile) {
	gone := func(name string) bool { return profiles[name] == nil }
	held := p.Held
	if !own {
		held = make(map[placer.Holding]int64)
	}
	for _, instance := range graph.Generations() {
		if !instance.Placed() || own && !instance.Deployed {
			continue
		}
		for _, stage := range instance.Stages {
			if own && stage.Selector != nil {
				stage.Workers = slices.DeleteFunc(slices.Clone(stage.Workers), gone)
			}
			p.hold(held, &stage)
		}
	}
	for h, bytes := range held {
		p.promised[p.Workers[h.Worker].Memory] += bytes
	}
}

func (p *problem) hold(held map[placer.Holding]int64, stage *Stage) {
	for _, name := range stage.Workers {
		worker, known := p.workers[name]
		for node := 0; known && node < len(stage.Memory); node++ {
			h := placer.Holding{Worker: worker, Node: p.nodes.of(stage.Nodes[node])}
			held[h] = max(held[h], stage.bytesOf(node))
		}
	}
}

// addLoad counts the stages that each worker has in a graph. A file without stages counts once.
func (p *problem) addLoad(instance *Instance) {
	stages := instance.Stages
	if stages == nil {
		stages = []Stage{{Workers: instance.Workers}}
	}
	for _, stage := range stages {
		for _, name := range stage.Workers {
			if worker, known := p.workers[name]; known && stage.Memory != nil {
				p.Workers[worker].Sized++
			} else if known {
				p.Workers[worker].Unsized++
			}
		}
	}
}

func (p *problem) addStage(s *Stage, candidates []string, before []Stage) {
	stage := placer.Stage{Entry: len(p.Stages) - s.Part, Layers: s.Layers.Total, Group: max(s.Ranks, 1)}
	for node, bytes := range s.Memory {
		stage.Nodes = append(stage.Nodes, placer.Node{ID: p.nodes.of(s.Nodes[node]), Bytes: bytes})
	}
	if i := slices.IndexFunc(before, func(old Stage) bool { return s.follows(&old) && old.layerCount() > 0 }); i >= 0 {
		stage.KeptLayers = before[i].layerCount()
	}
	if s.Selector == nil {
		candidates = s.Workers
	}
	var numbers []int
	for _, name := range candidates {
		numbers = append(numbers, p.workers[name])
	}
	for i, name := range s.keep(before, candidates) {
		place := placer.Place{Candidates: numbers, Kept: placer.None}
		if s.Selector == nil {
			place.Candidates = numbers[i : i+1]
		}
		if name != "" {
			place.Kept = p.workers[name]
		}
		stage.Places = append(stage.Places, place)
	}
	p.Stages = append(p.Stages, stage)
}

func (p *problem) addNeighbour(stage, other int) {
	neighbours := &p.Stages[stage].Neighbours
	if i, known := slices.BinarySearch(*neighbours, other); !known {
		*neighbours = slices.Insert(*neighbours, i, other)
	}
}
