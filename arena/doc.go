// Package arena hands out ranges of shared memory: all the tensors of a pass
// at once or none of them, to be freed singly and in any order.
//
// The arena records only what is free, as one address-ordered tree per segment,
// so it keeps nothing per tensor and a reservation costs O(log holes). A pass
// goes into the first hole that takes all of it; failing that, each item goes
// into the first hole that takes the item. A pass that fits neither way makes
// the arena grow, then waits for frees, and at last spills to files.
//
// # Invariants
//
//   - Reserved ranges never overlap and never move.
//   - A reservation that fails or is cancelled leaves nothing reserved.
//   - The memory segments together never exceed the capacity, and any request
//     whose [Span] is within the capacity can be met once the arena is empty.
//   - Only an empty segment is retired before Close, and no id is used twice.
//
// # Fairness
//
// A request that fits overtakes those that wait, so small passes do not queue
// behind a large one. Once the oldest waiter would fit were it not for those
// that overtook it, no other request gets memory until it is served. Since an
// overtaker may keep its space for good, overtaking resumes after 250 ms; that
// time doubles each time it runs out for the same waiter.
//
// # Locking
//
// One mutex guards all state, and no system call or hook runs under it.
// Segments are created and retired by a single background goroutine, which also
// calls the hooks. TryReserve, Free and Stats never wait for that
// goroutine, so they may be called while holding a lock that the hooks take.
// New, Reserve, ReserveNow and Close may not.
package arena
