package client

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Task is one request in a node's batch. It and its inputs are valid until the
// handler returns. The inputs are read-only: writing to one fails the request.
type Task struct {
	Request string // its id
	Params  []byte
	Walk    string
	Loops   []uint32 // the iterations of the loops around the node, outermost first
	// Rank is this runner's in a group of Ranks.
	Rank, Ranks int
	// Layers is this runner's part of a node that states its layers. Loaded is what Node.Load returned for it.
	Layers Layers
	Loaded any
	// Failed says that the task has no inputs, and is in the batch only because it
	// is in that of the group's other ranks.
	Failed bool
	// Traceparent continues the request's trace. It is empty if the request has none.
	Traceparent string
	// Resources is what earlier steps have attached to the request, by name. It must not be changed.
	Resources map[string][]byte

	duty    *wire.Duty
	order   *wire.Task
	chunks  []wire.Input
	inputs  [][]tensor.Tensor
	kept    []wire.Resident   // those of its inputs that were in the runner
	outputs [][]tensor.Tensor // nil if left out
	result  wire.TaskResult
}

func (t *Task) input(name string) int {
	i := slices.Index(t.duty.Inputs, name)
	if i < 0 {
		t.Fail(fmt.Errorf("it has no input %q, only %q", name, t.duty.Inputs))
	} else if t.Failed {
		return -1
	}
	return i
}

// Inputs returns the list of tensors that fills an input, or a chunk's items.
// Asking for an input that the node does not have fails the request.
func (t *Task) Inputs(name string) []tensor.Tensor {
	if i := t.input(name); i >= 0 {
		return t.inputs[i]
	}
	return nil
}

// Input returns an input's one tensor, or a chunk's items stacked on a new first
// axis. It reports false for an empty list. If there is no such tensor for another
// reason, it also fails the request.
func (t *Task) Input(name string) (tensor.Tensor, bool) {
	list := t.Inputs(name)
	if len(list) == 0 {
		return tensor.Tensor{}, false
	}
	one, err := list[0], error(nil)
	if t.duty.Streams[t.input(name)] {
		one, err = stack(list)
	} else if len(list) > 1 {
		err = fmt.Errorf("it is a list of %d tensors; use Inputs", len(list))
	}
	if err != nil {
		t.Fail(fmt.Errorf("input %q: %w", name, err))
	}
	return one, err == nil
}

// Chunk says whether a stream's chunk is its last, and how many of its items were in an earlier one.
func (t *Task) Chunk(name string) (final bool, overlap int) {
	if i := t.input(name); i >= 0 {
		return t.chunks[i].Final, int(t.chunks[i].Overlap)
	}
	return false, 0
}

// Output gives an output its list of tensors, which may be empty. They must be in
// host memory, and may be inputs. They are read when the handler returns, and a later
// step may reuse their buffers unless they are its inputs. An unknown name fails the request.
func (t *Task) Output(name string, tensors ...tensor.Tensor) {
	i := slices.Index(t.duty.Outputs, name)
	if i < 0 {
		t.Fail(fmt.Errorf("it has no output %q, only %q", name, t.duty.Outputs))
		return
	}
	t.outputs[i] = append([]tensor.Tensor{}, tensors...)
	for _, out := range tensors {
		out.Name = name
		if _, err := out.Size(); err != nil {
			t.Fail(err)
		} else if out.DevicePtr != 0 {
			t.Fail(fmt.Errorf("output %q is in device memory", name))
		} else if axes := t.duty.Axes[i]; len(out.Shape) < axes {
			t.Fail(fmt.Errorf("output %q is sharded along axis %d, and has the shape %v", name, axes-1, out.Shape))
		}
	}
}

// Stop stops the named loop for this request, after its current iteration.
func (t *Task) Stop(loop string) { t.result.Stops = append(t.result.Stops, loop) }

// Fail fails this request alone. The reason reaches its client.
func (t *Task) Fail(reason error) {
	if t.result.Outcome != wire.TaskFailed && !t.Failed {
		text := reason.Error()
		t.result.Outcome, t.result.Reason = wire.TaskFailed, text[:min(len(text), wire.MaxReason)]
	}
}

// NotYet puts the request off. It is offered again when another is gone, or after 5 ms.
func (t *Task) NotYet() {
	if t.result.Outcome == wire.TaskDone {
		t.result.Outcome = wire.TaskNotYet
	}
}
