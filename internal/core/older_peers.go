package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Lacks refuses something that the first protocol does not have, if that is what the peer speaks. Such a peer
// would never answer, or would end the link and lose the other passes on it. The peer may be nil.
func (p *Peer) Lacks(what string) error {
	if p == nil || p.build.Version != wire.FirstVersion {
		return nil
	}
	return wire.Errorf(wire.Invalid, "worker %q runs %v, which has no %s, and worker %q runs %v; upgrade worker %q",
		p.Worker, p.build, what, p.c.Name, wire.ThisBuild, p.Worker)
}

// CheckDTypes refuses a pass that has a dtype which the peer does not know. The peer may be nil.
func (p *Peer) CheckDTypes(pass *Pass) error {
	isNew := func(t wire.Spec) bool { return t.DType == tensor.C128 }
	if p == nil || p.build.Version != wire.FirstVersion || !slices.ContainsFunc(pass.Layout.Tensors, isNew) {
		return nil
	}
	return p.Lacks("complex128 tensors")
}
