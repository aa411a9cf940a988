// Package client sends and receives tensors through a tensorferry worker on
// the same host. It builds without cgo.
//
// A send copies host tensors once, into the worker's shared memory. A received
// Pass is a set of read-only views of that memory, or of another worker's.
// Graphs (Submit, Serve), jobs (SubmitJob, ServeJobs) and shared weights are built on that.
//
// # Lifetimes
//
// The bytes of a view never change until its tensor is released, whichever
// other process dies or stalls, and even after the Client is closed. They must
// not be touched afterwards: the garbage collector does not know of them.
// Ending a pass (Finish, Fail, Requeue) and releasing its memory are separate,
// and Pass.Close does both.
//
// Sends to one address arrive in the order of the calls.
//
// # Concurrency
//
// A Client and its passes may be used from any number of goroutines. A blocked
// call returns when its context ends, the client is closed or the worker dies.
// A call whose context ends asks the worker what came of it, and waits up to
// half a second for the answer; so it may still succeed.
//
// After an error that matches ErrLost, dial again.
package client
