package placer

import "math"

// finish shares the layers among the stages, which all have their workers and one layer, and records the result.
func (s *search) finish(sum cost) {
	mark := s.mark()
	rooms, contested := s.rooms()
	layers := make([]int, len(s.Stages))
	for _, stages := range s.splits {
		if !s.canKeepShares(stages) {
			s.share(stages, rooms, layers)
			continue
		}
		for _, i := range stages {
			layers[i] = s.Stages[i].KeptLayers
			s.takeLayers(i, layers[i])
		}
	}
	s.record(sum, layers)
	short := s.short
	s.undo(mark)
	if short > 0 && contested {
		s.tryShares(0, 0, 0, layers, sum)
	}
}

// canKeepShares reports whether an entry's stages have the workers that they had, with room for the same layers.
func (s *search) canKeepShares(stages []int) bool {
	total := 0
	for _, i := range stages {
		stage := &s.Stages[i]
		total += stage.KeptLayers
		for place, w := range s.workers[i] {
			kept := stage.KeptLayers > 0 && stage.Places[place].Kept == w
			if !kept || s.shortfall(w, stage.Nodes, stage.KeptLayers) > 0 {
				return false
			}
		}
	}
	return total == s.Stages[stages[0]].Layers
}

// rooms returns, by stage, the bytes that its smallest worker has for layers. It also
// reports whether two such places draw on one memory, which they then have equal parts of.
func (s *search) rooms() (rooms []int64, contested bool) {
	sharers := make(map[int]int64) // by memory
	for i, stage := range s.Stages {
		for _, w := range s.workers[i] {
			if stage.Layers > 0 {
				sharers[s.Workers[w].Memory]++
			}
		}
	}
	rooms = make([]int64, len(s.Stages))
	for i, stage := range s.Stages {
		if stage.Layers == 0 {
			continue
		}
		rooms[i] = math.MaxInt64
		for _, w := range s.workers[i] {
			count := sharers[s.Workers[w].Memory]
			contested = contested || count > 1
			room := s.left(w) / count
			for _, n := range stage.Nodes {
				room += s.held[Holding{w, n.ID}]
			}
			rooms[i] = min(rooms[i], max(room, 1))
		}
	}
	return rooms, contested
}

// share gives out an entry's layers one by one, in proportion to the rooms by the Sainte-Laguë
// method. A stage that has no memory for another layer gets one only if none has.
func (s *search) share(stages []int, rooms []int64, layers []int) {
	for _, i := range stages {
		layers[i] = 1
	}
	for range s.Stages[stages[0]].Layers - len(stages) {
		var next int
		var leastShort int64 = math.MaxInt64
		var mostRoom float64
		for _, i := range stages {
			var short int64
			for _, w := range s.workers[i] {
				short += s.shortfall(w, s.Stages[i].Nodes, layers[i]+1)
			}
			s.budget -= len(s.workers[i])
			room := float64(rooms[i]) / float64(2*layers[i]+1)
			if short < leastShort || short == leastShort && room > mostRoom {
				next, leastShort, mostRoom = i, short, room
			}
		}
		layers[next]++
		s.takeLayers(next, layers[next])
	}
}

func (s *search) takeLayers(stage, layers int) {
	for _, w := range s.workers[stage] {
		s.take(w, s.Stages[stage].Nodes, layers)
	}
}

// tryShares tries every way of sharing the layers, from a stage of a split on. The earlier stages
// of that split have been given some. Stages that draw on one memory may fit only out of proportion.
func (s *search) tryShares(split, part, given int, layers []int, sum cost) {
	if split == len(s.splits) {
		s.record(sum, layers)
		return
	}
	stages := s.splits[split]
	if part == len(stages) {
		s.tryShares(split+1, 0, 0, layers, sum)
		return
	}
	stage, later := stages[part], len(stages)-part-1
	least, most := 1, s.Stages[stage].Layers-given-later
	if later == 0 {
		least = most
	}
	defer s.undo(s.mark())
	for count := least; count <= most && s.budget > 0; count++ {
		s.budget -= len(s.workers[stage])
		s.takeLayers(stage, count)
		sum[Short] = s.short
		if !s.improves(sum) {
			return
		}
		layers[stage] = count
		s.tryShares(split, part+1, given+count, layers, sum)
	}
}
