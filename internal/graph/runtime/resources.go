package runtime

import (
	"bytes"
	"cmp"
	"slices"
	"unicode/utf8"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A request remembers the names that were removed, so these bound its entries beyond the limits on what it holds.
const (
	maxEntries    = 16 * wire.MaxResources
	maxEntryBytes = 16 * wire.MaxResourceBytes
)

// resources is what runners have attached to a request, as far as this worker knows. A change goes to another
// worker just ahead of the next letter that may let a step run there, and to a runner with its next task.
type resources struct {
	entries []resource
	size    int    // of their names and values
	version uint64 // the highest that it has seen
	changes uint64
	// These say how many of the changes each has been told.
	workers map[spec.WorkerID]uint64
	runners map[*Runner]uint64
}

// resource is the latest value of a name. One that is empty stays, so that an older value cannot come back.
type resource struct {
	wire.Resource
	version uint64        // above that of every value that its writer knew of
	writer  spec.WorkerID // the higher wins between equal versions
	change  uint64
}

// attach gives names the values that a task has set.
func (r *request) attach(values []wire.Resource) {
	for _, value := range values {
		r.setResource(resource{Resource: value, version: r.resources.version + 1, writer: r.rt.self})
	}
	r.checkResources()
}

// handleResource takes a value from another worker.
func (r *request) handleResource(l *wire.Letter) {
	value := wire.Resource{Name: string(l.Body[:l.Index]), Value: l.Body[l.Index:]}
	r.setResource(resource{Resource: value, version: l.Count, writer: spec.WorkerID(l.Pass)})
}

func validResource(g *spec.Graph, l *wire.Letter) bool {
	return len(l.Body) <= wire.MaxResourceBytes && int(l.Index) <= len(l.Body) && utf8.Valid(l.Body[:l.Index]) &&
		int(l.Pass) < len(g.Workers)
}

func (r *request) setResource(fresh resource) {
	rs := &r.resources
	i := slices.IndexFunc(rs.entries, func(old resource) bool { return old.Name == fresh.Name })
	var old resource
	if i >= 0 {
		old = rs.entries[i]
	}
	if cmp.Or(cmp.Compare(fresh.version, old.version), cmp.Compare(fresh.writer, old.writer)) <= 0 {
		return
	}
	size := rs.size - len(old.Name) - len(old.Value) + len(fresh.Name) + len(fresh.Value)
	if size > maxEntryBytes || i < 0 && len(rs.entries) == maxEntries {
		r.failf(wire.TooLarge,
			"the request's resources, with the names that were removed, pass the limit of %d names or %d bytes",
			maxEntries, maxEntryBytes)
		return
	}
	rs.size = size
	rs.version = max(rs.version, fresh.version)
	rs.changes++
	fresh.change = rs.changes
	if i < 0 {
		rs.entries = append(rs.entries, fresh)
	} else {
		rs.entries[i] = fresh
	}
}

// checkResources fails a request whose runners have attached too much.
func (r *request) checkResources() {
	held := r.resources.current()
	if len(held) > wire.MaxResources {
		r.failf(wire.TooLarge, "the request's resources have more than %d names, which is the limit", wire.MaxResources)
	} else if size := wire.ResourceBytes(held); size > wire.MaxResourceBytes {
		r.failf(wire.TooLarge, "the request's resources take %d bytes, above the limit of %d",
			size, wire.MaxResourceBytes)
	}
}

// since returns the values that have changed after some change.
func (rs *resources) since(change uint64) (values []wire.Resource) {
	for _, one := range rs.entries {
		if one.change > change {
			values = append(values, one.Resource)
		}
	}
	return values
}

// current returns the values that have not been removed.
func (rs *resources) current() (values []wire.Resource) {
	for _, one := range rs.entries {
		if len(one.Value) > 0 {
			values = append(values, one.Resource)
		}
	}
	return values
}

// newsFor returns what a runner has yet to be told.
func (rs *resources) newsFor(runner *Runner) []wire.Resource {
	if rs.changes == rs.runners[runner] {
		return nil
	}
	if rs.runners == nil {
		rs.runners = make(map[*Runner]uint64)
	}
	news := rs.since(rs.runners[runner])
	rs.runners[runner] = rs.changes
	return news
}

// postResources sends another worker what it has yet to be told. No later letter overtakes these.
func (r *request) postResources(to spec.WorkerID) {
	rs := &r.resources
	if rs.changes == rs.workers[to] {
		return
	}
	if rs.workers == nil {
		rs.workers = make(map[spec.WorkerID]uint64)
	}
	for _, one := range rs.entries {
		if one.change > rs.workers[to] && one.writer != to {
			r.rt.post(to, &wire.Letter{
				Kind: wire.LetterResource, Request: r.handle, Count: one.version, Pass: uint32(one.writer),
				Index: uint32(len(one.Name)), Body: append([]byte(one.Name), one.Value...),
			})
		}
	}
	rs.workers[to] = rs.changes
}

// cloneResources copies values out of the frame that brought them.
func cloneResources(values []wire.Resource) (clones []wire.Resource) {
	for _, one := range values {
		clones = append(clones, wire.Resource{Name: one.Name, Value: bytes.Clone(one.Value)})
	}
	return clones
}
