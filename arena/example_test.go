package arena_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tensorferry/tensorferry/arena"
)

func Example() {
	a, err := arena.New(arena.Config{Name: "example", Capacity: 1 << 20})
	if err != nil {
		log.Fatal(err)
	}

	// Two rows of one tensor stay together; the third item starts aligned.
	items := []arena.Item{{Size: 100}, {Size: 100, Joined: true}, {Size: 8}}
	extents := make([]arena.Extent, len(items))
	if err := a.Reserve(context.Background(), items, extents); err != nil {
		log.Fatal(err)
	}
	fmt.Println(extents, a.Stats().Used)

	a.Free(extents[:1])
	fmt.Println(a.Stats().Used)

	if err := a.Close(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// [{1 0 100} {1 100 156} {1 256 64}] 320
	// 220
}
