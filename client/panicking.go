package client

import "runtime"

// panicking reports whether its caller is being run by a panic: deferred itself, or
// called by a function that is. Unlike recover, it leaves the panic as it is.
func panicking() bool {
	const skipped = 3 // runtime.Callers, this function and its caller
	var callers [3]uintptr
	for _, pc := range callers[:runtime.Callers(skipped, callers[:])] {
		if runtime.FuncForPC(pc-1).Name() == "runtime.gopanic" {
			return true
		}
	}
	return false
}
