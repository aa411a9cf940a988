package bookkeeping_test

import (
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/tensor"
)

// A pass of two tensors goes to two readers. The sender's safety hold keeps it
// alive until both have theirs.
func Example() {
	store, now := bookkeeping.New(), time.Now()
	sender, alice, bob := store.NewHolder("sender"), store.NewHolder("alice"), store.NewHolder("bob")

	safety := store.Put(sender, now, []bookkeeping.Descriptor{
		{DType: tensor.BF16, Shape: []int64{4096}, Size: 8192, Owner: "a"},
		{DType: tensor.I64, Shape: []int64{1}, Size: 8, Owner: "a"},
	})
	store.Stamp(store.IDs(safety), []bookkeeping.Location{
		{Segment: 1, Offset: 0, Span: 8192},
		{Segment: 1, Offset: 8192, Span: 64},
	})
	toAlice := store.Hold(alice, now, store.IDs(safety))
	toBob := store.Hold(bob, now, store.IDs(safety))
	store.Release(safety, nil)

	report := func(event string, freed []bookkeeping.Freed) {
		fmt.Printf("%s: %d live\n", event, store.Len())
		for _, f := range freed {
			fmt.Printf("  free %d bytes at %d\n", f.Span, f.Offset)
		}
	}
	report("alice releases", store.Release(toAlice, nil))
	report("alice releases again", store.Release(toAlice, nil))
	report("bob releases the first", store.ReleaseAt(toBob, []uint32{0}, nil))
	report("bob dies", store.CloseHolder(bob, nil))

	// Output:
	// alice releases: 2 live
	// alice releases again: 2 live
	// bob releases the first: 1 live
	//   free 8192 bytes at 0
	// bob dies: 0 live
	//   free 64 bytes at 8192
}
