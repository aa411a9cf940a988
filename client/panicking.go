package client

import (
	"runtime"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// unwinding is the place in the runtime from which a panic calls deferred functions.
// Comparing with it costs less than looking up the names of callers.
var unwinding = func() (pc uintptr) {
	defer func() {
		const skipped = 2 // runtime.Callers and this function
		var caller [1]uintptr
		runtime.Callers(skipped, caller[:])
		pc = caller[0]
		_ = recover()
	}()
	panic("finding where a panic calls from")
}()

// closingVerdict returns Finish, or Abandon if its caller is being run by a panic: deferred
// itself, or called by a function that is. Unlike recover, it leaves the panic as it is.
func closingVerdict() wire.Verdict {
	const skipped = 3 // runtime.Callers, this function and its caller
	var callers [3]uintptr
	found := runtime.Callers(skipped, callers[:])
	if slices.Contains(callers[:found], unwinding) {
		return wire.Abandon
	}
	return wire.Finish
}
