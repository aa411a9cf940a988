package client

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// maxStepResources bounds what all the tasks of a step attach, so that its answer fits a frame.
const maxStepResources = wire.MaxDescription / 2

// Attach gives the request a copy of a value, such as the KV blocks that the runner holds for it. The value
// reaches the request's later steps and its status, if this task succeeds. An empty value removes the name.
func (t *Task) Attach(name string, value []byte) {
	if !utf8.ValidString(name) {
		t.Fail(fmt.Errorf("the resource's name %q is not UTF-8", name))
		return
	}
	others := slices.DeleteFunc(t.result.Resources, func(one Resource) bool { return one.Name == name })
	t.result.Resources = append(others, Resource{Name: name, Value: bytes.Clone(value)})
}

// limitAttached fails a task that has attached too much, and returns the bytes that it has attached otherwise.
func (t *Task) limitAttached(room int) int {
	switch size := wire.ResourceBytes(t.result.Resources); {
	case size > wire.MaxResourceBytes || len(t.result.Resources) > wire.MaxResources:
		t.Fail(fmt.Errorf("it attached %d names and %d bytes, and the limits are %d and %d",
			len(t.result.Resources), size, wire.MaxResources, wire.MaxResourceBytes))
	case size > room:
		t.Fail(fmt.Errorf("its batch attached more than %d bytes, which is the limit", maxStepResources))
	default:
		return size
	}
	t.result.Resources = nil
	return 0
}

// withResources returns resources with some changes, and leaves the given map as it is.
func withResources(resources map[string][]byte, changes []Resource) map[string][]byte {
	if len(changes) == 0 {
		return resources
	}
	changed := make(map[string][]byte)
	maps.Copy(changed, resources)
	for _, one := range changes {
		changed[one.Name] = one.Value
		if len(one.Value) == 0 {
			delete(changed, one.Name)
		}
	}
	return changed
}

// tokensIn counts the elements of the tensors whose type is one for token ids.
func tokensIn(tensors []tensor.Tensor) (tokens uint64) {
	for _, one := range tensors {
		if one.DType == tensor.I32 || one.DType == tensor.I64 {
			size, _ := one.Size() // Output has checked it
			tokens += uint64(size) * 8 / uint64(one.DType.Bits())
		}
	}
	return tokens
}
