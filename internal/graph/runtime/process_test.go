package runtime

import (
	"fmt"
	"maps"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// process is a runner, which does what the client libraries do.
type process struct {
	host   *host
	runner *Runner
	line   string
	duties wire.Duties
	dead   bool

	known   map[string]string // parameters, by request
	gone    map[string]bool
	kept    map[wire.Resident]piece
	made    map[uint64][]*value    // by run; nil if that failed
	spoiled map[wire.Resident]bool // by their last reader
	batches []string

	resources map[string]map[string][]byte // by request, as the worker has told them
	attached  map[uint64][]wire.Resource   // by run
}

// attachAll gives each stage a runner on each of its workers.
func (w *world) attachAll(maxBatch int) {
	for _, stage := range w.graph.Stages {
		for _, id := range slices.Concat(stage.Replicas...) {
			w.hosts[id].attach(maxBatch, stage.Names...)
		}
	}
	w.run()
}

func (h *host) attach(maxBatch int, names ...spec.NameID) *process {
	var offers []wire.Offer
	for _, name := range names {
		offers = append(offers, wire.Offer{Node: h.graph.Names[name], MaxBatch: maxBatch})
	}
	p := &process{
		host: h, line: offers[0].Node + "@" + h.rt.workerName(h.id),
		known: map[string]string{}, gone: map[string]bool{}, kept: map[wire.Resident]piece{}, made: map[uint64][]*value{},
		spoiled: map[wire.Resident]bool{}, resources: map[string]map[string][]byte{}, attached: map[uint64][]wire.Resource{},
	}
	var err error
	p.runner, p.duties, err = h.rt.Attach(p.line, offers)
	require.NoError(h.t, err)
	p.runner.Owner, h.runners = p, append(h.runners, p)
	return p
}

func (p *process) kill() {
	p.dead = true
	p.host.rt.Detach(p.runner, "went away")
}

func (p *process) do(line string, event func()) {
	p.host.later(line, func() {
		if !p.dead && !p.host.dead {
			event()
		}
	})
}

func (h *host) Work(r *Runner, w *wire.Work, ids []bookkeeping.ID) {
	p, pieces := r.Owner.(*process), h.pieces(ids)
	work := wire.Work{Number: w.Number, Node: w.Node, Tasks: slices.Clone(w.Tasks), Inputs: slices.Clone(w.Inputs)}
	p.do(p.line, func() { p.work(&work, pieces) })
}

func (h *host) Tell(r *Runner, frame wire.Frame) {
	p := r.Owner.(*process)
	frame, _, _ = new(wire.Codec).Decode(wire.Append(nil, frame))
	p.do(p.line, func() {
		switch f := frame.(type) {
		case *wire.Stage:
			var tensors [][]int64
			for _, key := range f.Residents {
				require.Contains(h.t, p.kept, key)
				require.False(h.t, p.spoiled[key], "a tensor is staged after its last reader")
				tensors = append(tensors, p.kept[key].rows)
			}
			p.do(p.line+" back", func() { h.put(tensors, func(ids []bookkeeping.ID) { h.rt.Staged(r, f, ids) }) })
		case *wire.Forget:
			for _, key := range f.Residents {
				require.Contains(h.t, p.kept, key)
				delete(p.kept, key)
			}
			for _, request := range f.Requests {
				require.Contains(h.t, p.known, request, "a runner must be told once that a request is gone")
				delete(p.known, request)
				p.gone[request] = true
			}
		}
	})
}

func (p *process) work(w *wire.Work, pieces []piece) {
	duty, done := p.duties[w.Node], &wire.Complete{Number: w.Number, Compute: 1}
	var staged [][]int64
	var batch []string
	for _, task := range w.Tasks {
		if batch = append(batch, task.Request); task.New {
			require.False(p.host.t, p.gone[task.Request], "a request came back")
			p.known[task.Request] = string(task.Params)
			p.resources[task.Request] = map[string][]byte{}
		}
		for _, one := range task.Resources {
			p.resources[task.Request][one.Name] = one.Value
		}
		c, a := call{params: p.known[task.Request], loops: task.Loops.List(), rank: duty.Rank}, answer{outcome: wire.TaskFailed}
		if !task.Failed {
			require.Contains(p.host.t, p.known, task.Request)
			kept := true
			c.resources = maps.Clone(p.resources[task.Request])
			var read, owned []wire.Resident
			for _, in := range w.Inputs[:len(duty.Inputs)] {
				for _, one := range p.attached[in.Run] {
					c.resources[one.Name] = one.Value
				}
				keys := p.residents(in, pieces[:in.Parcels])
				read = append(read, keys...)
				if in.LastReader {
					owned = append(owned, keys...)
				}
				v := p.read(in, pieces[:in.Parcels])
				if pieces, kept = pieces[in.Parcels:], kept && v != nil; kept {
					c.inputs = append(c.inputs, argument{*v, in.Final, int(in.Overlap)})
				}
			}
			if w.Inputs, a.outcome = w.Inputs[len(duty.Inputs):], wire.TaskSkipped; kept {
				a = p.host.function(duty, c)
				p.spoil(read, owned, a.outcome)
			}
		}
		done.Results = append(done.Results, p.answer(duty, task, a, &staged))
	}
	p.batches = append(p.batches, fmt.Sprint(duty.Node, batch))
	line := p.line + " back"
	if len(staged) == 0 { // such an answer can overtake one that waits for room
		line += " at once"
	}
	p.do(line, func() { p.host.put(staged, func(ids []bookkeeping.ID) { p.host.rt.Complete(p.runner, done, ids) }) })
}

// residents lists the kept tensors of an input.
func (p *process) residents(in wire.Input, pieces []piece) (keys []wire.Resident) {
	if made, _ := at(p.made[in.Run], in.Output); made != nil {
		for position := range made.tensors {
			keys = append(keys, wire.Resident{Run: in.Run, Output: in.Output, Position: uint32(position)})
		}
	}
	for _, piece := range pieces {
		if piece.resident.Run != 0 {
			keys = append(keys, piece.resident)
		}
	}
	return keys
}

// spoil stands for a node that overwrites every input of which it is the last reader.
func (p *process) spoil(read, owned []wire.Resident, outcome wire.TaskOutcome) {
	times := make(map[wire.Resident]int)
	for _, key := range read {
		require.False(p.host.t, p.spoiled[key], "a tensor is read after its last reader")
		times[key]++
	}
	for _, key := range owned {
		require.Equal(p.host.t, 1, times[key], "a tensor's last reader has it twice")
		p.spoiled[key] = outcome == wire.TaskDone
	}
}

func (p *process) read(in wire.Input, pieces []piece) *value {
	if in.Run != 0 {
		v, _ := at(p.made[in.Run], in.Output)
		if v != nil && len(v.tensors) == 0 {
			return &value{}
		}
		return v
	}
	for i, piece := range pieces {
		if piece.resident.Run != 0 {
			require.Contains(p.host.t, p.kept, piece.resident)
			pieces[i] = p.kept[piece.resident]
		}
	}
	return new(join(pieces))
}

func (p *process) answer(duty wire.Duty, task wire.Task, a answer, staged *[][]int64) wire.TaskResult {
	result := wire.TaskResult{Outcome: a.outcome, Reason: "it went wrong", Stops: a.stops, Staged: task.Stage, Resources: a.attached}
	p.attached[task.Run] = a.attached
	if len(a.stops) > 0 {
		result.Staged |= task.StageOnStop
	}
	for i, tensors := range a.outputs {
		result.Tokens = append(result.Tokens, uint64(len(slices.Concat(tensors...))))
		if result.Counts, p.made[task.Run] = append(result.Counts, 0), append(p.made[task.Run], nil); tensors == nil {
			continue
		}
		result.Counts[i], p.made[task.Run][i] = uint32(len(tensors)+1), &value{tensors, duty.Axes[i] != 0}
		for position, rows := range tensors {
			if result.Staged&(1<<i) != 0 {
				*staged = append(*staged, rows)
			}
			if task.Keep&(1<<i) != 0 {
				p.kept[wire.Resident{Run: task.Run, Output: uint32(i), Position: uint32(position)}] = piece{rows: rows, sharded: duty.Axes[i] != 0}
			}
		}
	}
	return result
}

func at[T any](list []T, i uint32) (element T, ok bool) {
	if int(i) >= len(list) {
		return element, false
	}
	return list[i], true
}
