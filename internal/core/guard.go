package core

import (
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Guard is a feature's say over the channels whose names have a prefix.
type Guard interface {
	// AdmitConsumer may refuse a Recv.
	AdmitConsumer(channel string) error
	// AdmitPass may refuse a pass, which comes from a peer or, if that is nil, from a client.
	// Otherwise the pass enters the channel, with the owner that it returns in place of the given one.
	AdmitPass(channel string, from *Peer, pass *Pass, owner EntryOwner) (EntryOwner, error)
}

type prefixGuard struct {
	Guard
	prefix string
}

// Reserve gives a feature the channels whose names have a prefix.
func (cs *Channels) Reserve(prefix string, g Guard) {
	cs.guards = append(cs.guards, prefixGuard{g, prefix})
}

func (cs *Channels) guardOf(name string) Guard {
	for _, g := range cs.guards {
		if strings.HasPrefix(name, g.prefix) {
			return g.Guard
		}
	}
	return unguarded{}
}

// CheckUnreserved refuses a channel that a feature has reserved. Other features must not Enqueue there.
func (cs *Channels) CheckUnreserved(name string) error {
	if cs.guardOf(name) != (unguarded{}) {
		return wire.Errorf(wire.Invalid, "the name of channel %q is reserved", name)
	}
	return nil
}

type unguarded struct{}

func (unguarded) AdmitConsumer(string) error { return nil }

func (unguarded) AdmitPass(_ string, _ *Peer, _ *Pass, owner EntryOwner) (EntryOwner, error) {
	return owner, nil
}

// Close fails the passes that wait in a channel, and the calls that wait for one.
func (cs *Channels) Close(name string, why wire.Error) {
	if ch := cs.byName[name]; ch != nil {
		ch.failWaiting(why)
		for r := range ch.waiters.All() {
			r.Fail(why)
		}
	}
}
