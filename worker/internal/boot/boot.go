// Package boot decides when a starting worker may serve. It does no IO and takes
// no lock: the worker reports each start-up step as it happens.
//
// Facts may come in any order, and repeat. The eighth makes the worker available,
// and any fault before that makes it faulted. Either outcome is reported once
// and then latched: what fails later is a runtime event, not a matter of boot.
package boot

import (
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Fact is something that must be true before a worker serves.
type Fact uint8

// The readiness facts.
const (
	ProcessAlive    Fact = iota
	ControlAccepted      // its socket has answered a request
	IDConfirmed          // and the answer came from this worker
	ArenaMapped
	DeviceReady
	TransportBound
	PoolJoinBegun // on one host, it is registered in the runtime directory
	InboxOpen     // it can take clients' frames
	facts
)

var factNames = [facts]string{
	"process_alive", "control_accepted", "id_confirmed", "arena_mapped",
	"device_ready", "transport_bound", "pool_join_begun", "inbox_open",
}

func (f Fact) String() string { return factNames[f] }

// The kinds of fault.
const (
	ArenaConstruction = "arena_construction"
	WorkerStartup     = "worker_startup"
	TransportEndpoint = "transport_endpoint"
	InvalidIdentity   = "invalid_identity"
)

// Fault is why a worker did not come up.
type Fault struct {
	// Kind is "arena_construction", "worker_startup", "transport_endpoint" or
	// "invalid_identity".
	Kind string
	Err  error
	// Fix tells an operator what to do about it.
	Fix string
}

func (f *Fault) Error() string {
	return fmt.Sprintf("boot fault %s: %v. Fix: %s", f.Kind, f.Err, f.Fix)
}

// Unwrap returns the cause.
func (f *Fault) Unwrap() error { return f.Err }

// Outcome is how a boot ended. The zero value says that it has not.
type Outcome uint8

// The outcomes.
const (
	Available Outcome = iota + 1
	Faulted
)

// Machine is the boot of one worker. Each input returns the outcome that it
// brought about, and so at most one ever returns other than zero.
type Machine struct {
	name    string
	known   [facts]bool
	outcome Outcome
	fault   *Fault
}

// New begins the boot of the worker that was configured with the given name.
func New(name string) *Machine { return &Machine{name: name} }

// Learn records a fact.
func (m *Machine) Learn(f Fact) Outcome {
	if m.outcome != 0 {
		return 0
	}
	m.known[f] = true
	if len(m.Missing()) == 0 {
		m.outcome = Available
	}
	return m.outcome
}

// Confirm records the name that answered at the worker's socket.
func (m *Machine) Confirm(name string) Outcome {
	if name == m.name {
		return m.Learn(IDConfirmed)
	}
	return m.Fail(&Fault{
		Kind: InvalidIdentity,
		Err:  fmt.Errorf("the socket of worker %q was answered by %q", m.name, name),
		Fix:  "let nothing but workers write to the runtime directory",
	})
}

// Fail records a fault.
func (m *Machine) Fail(f *Fault) Outcome {
	if m.outcome != 0 {
		return 0
	}
	m.outcome, m.fault = Faulted, f
	return m.outcome
}

// Outcome returns how the boot ended, and the fault if there was one.
func (m *Machine) Outcome() (Outcome, *Fault) { return m.outcome, m.fault }

// Missing names the facts that are not known yet.
func (m *Machine) Missing() (names []string) {
	for f := range facts {
		if !m.known[f] {
			names = append(names, f.String())
		}
	}
	return names
}

// Addressed refuses a request that is meant for another worker. An empty name
// means whichever worker answers. It may be called during any other method.
func (m *Machine) Addressed(name string) error {
	if name != "" && name != m.name {
		return wire.Errorf(wire.WrongWorker, "this is worker %q, not %.80q", m.name, name)
	}
	return nil
}

// Admit refuses work that is meant for another worker, and then all work unless
// this one is available.
func (m *Machine) Admit(name string) error {
	if err := m.Addressed(name); err != nil || m.outcome == Available {
		return err
	}
	if m.outcome == Faulted {
		return wire.Errorf(wire.Unavailable, "worker %q did not start: %v", m.name, m.fault)
	}
	return wire.Errorf(wire.Unavailable, "worker %q is still booting, and lacks %s",
		m.name, strings.Join(m.Missing(), ", "))
}
