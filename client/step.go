package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"runtime/debug"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// work runs one step.
func (s *runnerState) work(ctx context.Context, w *wire.Work, item inboxItem) error {
	if len(w.Duty) > 0 { // it is the node's first step in a graph that has replaced another
		s.duties[w.Node] = new(wire.Duty)
		if err := json.Unmarshal(w.Duty, s.duties[w.Node]); err != nil {
			return err
		}
		s.noteReplacement(s.duties[w.Node])
	}
	defer item.release()
	duty, passes := s.duties[w.Node], item.passes
	tasks := make([]Task, len(w.Tasks))
	s.noteViews(passes)
	clear(s.reading)
	var batch []*Task
	for i := range tasks {
		t, order := &tasks[i], &w.Tasks[i]
		if order.New {
			s.known[order.Request] = &knownRequest{params: order.Params, last: make(map[uint32]outcome)}
		}
		*t = Task{
			Request: order.Request, Walk: duty.Walk, Loops: order.Loops.List(), Rank: duty.Rank, Ranks: duty.Ranks,
			Layers: duty.Layers,
			Failed: order.Failed, duty: duty, order: order, outputs: make([][]tensor.Tensor, len(duty.Outputs)),
			Traceparent: order.Traceparent,
		}
		if g := s.known[t.Request]; g != nil {
			g.resources = withResources(g.resources, order.Resources)
			t.Params, t.Resources = g.params, g.resources
		}
		if order.Failed {
			t.result.Outcome = wire.TaskSkipped
		} else {
			passes = s.read(t, w, passes)
		}
		if t.result.Outcome == wire.TaskDone || t.Failed {
			batch = append(batch, t)
		}
	}
	done := &wire.Complete{ID: s.in.id, Number: w.Number}
	if len(batch) > 0 {
		done.Compute = uint64(s.run(ctx, duty, batch).Microseconds())
	}
	answer := pendingAnswer{frame: done, failure: &done.Error}
	var staged []tensor.Tensor
	attached := 0
	for i := range tasks {
		attached += tasks[i].limitAttached(maxStepResources - attached)
		staged = s.collect(&tasks[i], w.Node, staged, &answer)
		done.Results = append(done.Results, tasks[i].result)
	}
	s.answer(ctx, answer, staged)
	return nil
}

// run gives a node its batch, and returns how long the node took.
func (s *runnerState) run(ctx context.Context, duty *wire.Duty, batch []*Task) time.Duration {
	s.kept.copyExcept(s.reading)
	failure := s.load(ctx, duty, batch)
	start := time.Now()
	if failure == nil {
		failure = s.handle(ctx, duty.Node, batch)
	}
	took := time.Since(start)
	if failure != nil && len(batch) > 1 {
		failure = fmt.Errorf("a batch of %d requests failed, and another may be the cause: %w", len(batch), failure)
	}
	for _, t := range batch {
		err := failure
		for i := 0; err == nil && i < len(t.kept); i++ {
			err = s.kept.check(t.kept[i])
		}
		if err != nil {
			t.Fail(err)
		}
	}
	return took
}

// handle calls a node's function. A write to an input in the arena is an error, and not a crash.
func (s *runnerState) handle(ctx context.Context, node string, batch []*Task) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		fault, isFault := cause.(interface{ Addr() uintptr })
		if isFault && s.inView(fault.Addr()) {
			err = errors.New("it wrote to an input, and inputs are read-only")
		} else if cause != nil {
			panic(cause)
		}
	}()
	return s.Nodes[node].Handle(ctx, batch)
}

// read takes a task's inputs off the front of a step's, and returns the passes that are left.
func (s *runnerState) read(t *Task, w *wire.Work, passes []*Pass) []*Pass {
	t.chunks = w.Inputs[:len(t.duty.Inputs)]
	w.Inputs = w.Inputs[len(t.duty.Inputs):]
	for i, in := range t.chunks {
		list, err := assemble(t.duty.Inputs[i], w.Parcels[:in.Parcels], passes, &s.kept)
		for j, p := range passes[:in.Parcels] {
			if p == nil {
				s.noteKept(t, w.Parcels[j].Resident)
			}
		}
		w.Parcels, passes = w.Parcels[in.Parcels:], passes[in.Parcels:]
		if err != nil {
			t.Fail(err)
			t.Failed = t.Ranks > 1
		} else if in.Run != 0 {
			list = s.promised(t, t.duty.Inputs[i], in)
		}
		t.inputs = append(t.inputs, list)
	}
	return passes
}

func (s *runnerState) noteKept(t *Task, key wire.Resident) {
	t.kept = append(t.kept, key)
	s.reading[key] = true
}

// promised returns an output of the task that this one was built on. Without it
// the task is skipped, but a group must still see it, unless all its ranks put it off.
func (s *runnerState) promised(t *Task, name string, in wire.Input) (list []tensor.Tensor) {
	for _, before := range s.known[t.Request].last {
		if before.run != in.Run {
			continue
		}
		if before.how == wire.TaskDone && before.counts[in.Output] > 0 {
			t.Resources = withResources(t.Resources, before.attached) // the worker has yet to learn of these
			for position := range before.counts[in.Output] - 1 {
				key := wire.Resident{Run: in.Run, Output: in.Output, Position: position}
				if _, there := s.kept.tensors[key]; !there { // its step could not be staged
					t.result.Outcome = wire.TaskSkipped
					t.Failed = t.Ranks > 1
					return nil
				}
				s.noteKept(t, key)
				list = append(list, s.kept.input(key))
				list[position].Name = name
			}
			return list
		}
		t.Failed = t.Ranks > 1 && before.how != wire.TaskNotYet
	}
	t.result.Outcome = wire.TaskSkipped
	return nil
}

// collect keeps the outputs that stay, and appends those that leave.
func (s *runnerState) collect(t *Task, node uint32, staged []tensor.Tensor, answer *pendingAnswer) []tensor.Tensor {
	t.result.Staged = t.order.Stage
	if len(t.result.Stops) > 0 {
		t.result.Staged |= t.order.StageOnStop
	}
	for i := 0; i < len(t.outputs) && t.result.Outcome == wire.TaskDone; i++ {
		t.result.Counts = append(t.result.Counts, 0)
		if t.outputs[i] != nil {
			t.result.Counts[i] = uint32(len(t.outputs[i]) + 1)
		}
		t.result.Tokens = append(t.result.Tokens, tokensIn(t.outputs[i]))
		for position, one := range t.outputs[i] {
			out := keptTensor{Tensor: one, axis: t.duty.Axes[i], node: t.duty.Node}
			if t.order.Keep&(1<<i) != 0 {
				copies := len(out.Strides) > 0 || s.inView(reflect.ValueOf(out.Data).Pointer())
				if copies {
					out.Tensor, _ = rowMajor(one) // Output has checked it
				}
				out.Name = t.duty.Outputs[i]
				key := wire.Resident{Run: t.order.Run, Output: uint32(i), Position: uint32(position)}
				s.kept.keep(key, out, copies)
				answer.kept = append(answer.kept, key)
			}
			if t.result.Staged&(1<<i) != 0 {
				staged = out.appendTo(staged)
			}
		}
	}
	if g := s.known[t.Request]; g != nil && t.duty.Speculates {
		g.last[node] = outcome{t.order.Run, t.result.Outcome, t.result.Counts, t.result.Resources}
	}
	return staged
}

func (s *runnerState) noteViews(passes []*Pass) {
	s.views = s.views[:0]
	for _, p := range passes {
		if p != nil {
			data := p.At(0).Data
			start := reflect.ValueOf(data).Pointer()
			s.views = append(s.views, [2]uintptr{start, start + uintptr(len(data))})
		}
	}
}

// inView reports whether an address is in an input that the step's end releases.
func (s *runnerState) inView(address uintptr) bool {
	return slices.ContainsFunc(s.views, func(view [2]uintptr) bool { return view[0] <= address && address < view[1] })
}
