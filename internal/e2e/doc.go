// Package e2e tests tensorferry from outside, through real processes and real
// sockets. It holds only tests.
//
// They build the command themselves, with the race detector when they have it,
// or use the binary that $TENSORFERRY_TEST_BIN names. Clients that get killed or
// stopped are the test binary run again. Under -thorough, the tests take more
// turns, and the longest ones run too.
//
// What needs no second process is tested beside its code, as in package client.
package e2e
