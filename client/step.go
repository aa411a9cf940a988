package client

import (
	"context"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// work runs one step.
func (s *serving) work(ctx context.Context, w *wire.Work, l letter) {
	defer l.release()
	duty, tasks, passes := s.duties[w.Node], make([]Task, len(w.Tasks)), l.passes
	s.noteViews(passes)
	var batch []*Task
	for i := range tasks {
		t, order := &tasks[i], &w.Tasks[i]
		if order.New {
			s.known[order.Request] = &guest{params: order.Params, last: make(map[uint32]outcome)}
		}
		*t = Task{
			Request: order.Request, Walk: duty.Walk, Loops: order.Loops.List(), Rank: duty.Rank, Ranks: duty.Ranks, Failed: order.Failed,
			duty: duty, order: order, outputs: make([][]tensor.Tensor, len(duty.Outputs)),
		}
		if g := s.known[t.Request]; g != nil {
			t.Params = g.params
		}
		if order.Failed {
			t.result.Outcome, batch = wire.TaskSkipped, append(batch, t)
		} else if passes = s.read(t, w, passes); t.result.Outcome == wire.TaskDone || t.Failed {
			batch = append(batch, t)
		}
	}
	start := time.Now()
	if len(batch) > 0 {
		if err := s.Nodes[duty.Node].Handle(ctx, batch); err != nil {
			for _, t := range batch {
				t.Fail(err)
			}
		}
	}
	done := &wire.Complete{ID: s.in.id, Number: w.Number, Compute: uint64(time.Since(start).Microseconds())}
	var staged []tensor.Tensor
	for i := range tasks {
		staged = s.collect(&tasks[i], w.Node, staged)
		done.Results = append(done.Results, tasks[i].result)
	}
	s.answer(ctx, done, staged, &done.Error)
}

// read takes a task's inputs off the front of a step's, and returns the passes that are left.
func (s *serving) read(t *Task, w *wire.Work, passes []*Pass) []*Pass {
	t.chunks, w.Inputs = w.Inputs[:len(t.duty.Inputs)], w.Inputs[len(t.duty.Inputs):]
	for i, in := range t.chunks {
		list, err := assemble(t.duty.Inputs[i], w.Parcels[:in.Parcels], passes, s.kept)
		if w.Parcels, passes = w.Parcels[in.Parcels:], passes[in.Parcels:]; err != nil {
			t.Fail(err)
			t.Failed = t.Ranks > 1
		} else if in.Run != 0 {
			list = s.promised(t, in)
		}
		t.inputs = append(t.inputs, list)
	}
	return passes
}

// promised returns an output of the task that this one was built on. Without it
// the task is skipped, but a group must still see it, unless all its ranks put it off.
func (s *serving) promised(t *Task, in wire.Input) []tensor.Tensor {
	for _, before := range s.known[t.Request].last {
		if before.run != in.Run {
			continue
		} else if before.how == wire.TaskDone && before.outputs[in.Output] != nil {
			return before.outputs[in.Output]
		}
		t.Failed = t.Ranks > 1 && before.how != wire.TaskNotYet
	}
	t.result.Outcome = wire.TaskSkipped
	return nil
}

// collect keeps the outputs that stay, and appends those that leave.
func (s *serving) collect(t *Task, node uint32, staged []tensor.Tensor) []tensor.Tensor {
	if g := s.known[t.Request]; g != nil && t.duty.Speculates {
		g.last[node] = outcome{t.order.Run, t.result.Outcome, t.outputs}
	}
	if t.result.Staged = t.order.Stage; len(t.result.Stops) > 0 {
		t.result.Staged |= t.order.StageOnStop
	}
	for i := 0; i < len(t.outputs) && t.result.Outcome == wire.TaskDone; i++ {
		if t.result.Counts = append(t.result.Counts, 0); t.outputs[i] != nil {
			t.result.Counts[i] = uint32(len(t.outputs[i]) + 1)
		}
		for position, out := range t.outputs[i] {
			if t.order.Keep&(1<<i) != 0 {
				if len(out.Strides) > 0 || s.isView(out.Data) {
					out, _ = rowMajor(out) // Output has checked it
				}
				t.outputs[i][position] = out
				s.kept[wire.Resident{Run: t.order.Run, Output: uint32(i), Position: uint32(position)}] = keepsake{out, t.duty.Axes[i]}
			}
			if t.result.Staged&(1<<i) != 0 {
				staged = keepsake{out, t.duty.Axes[i]}.appendTo(staged)
			}
		}
	}
	return staged
}

func (s *serving) noteViews(passes []*Pass) {
	s.views = s.views[:0]
	for _, p := range passes {
		if p != nil {
			data := p.At(0).Data
			start := reflect.ValueOf(data).Pointer()
			s.views = append(s.views, [2]uintptr{start, start + uintptr(len(data))})
		}
	}
}

// isView reports whether bytes are those of an input, which the step's end releases.
func (s *serving) isView(data []byte) bool {
	start := reflect.ValueOf(data).Pointer()
	return slices.ContainsFunc(s.views, func(view [2]uintptr) bool { return view[0] <= start && start < view[1] })
}

// keepsake is an output, and its axis as in wire.Parcel.
type keepsake struct {
	tensor.Tensor
	axis int
}

func (k keepsake) appendTo(staged []tensor.Tensor) []tensor.Tensor {
	if k.Name = strconv.Itoa(len(staged)); k.axis > 1 {
		k.Tensor = moveAxis(k.Tensor, k.axis-1, 0)
	}
	return append(staged, k.Tensor)
}
