package events

import "github.com/tensorferry/tensorferry/internal/wire"

// Exporter turns the results of something that sends telemetry out of the worker into events.
type Exporter struct {
	hub      *Hub
	name     string
	degraded bool // the hub's lock guards it
}

// Exporter returns an Exporter whose events have the name as their subject. It starts out healthy.
func (h *Hub) Exporter(name string) *Exporter { return &Exporter{hub: h, name: name} }

// Report takes the result of one export. Only the first failure, and the first success after
// that, give an event. It reports whether this result did.
func (e *Exporter) Report(failure error) (changed bool) {
	kind, detail := wire.KindEventsExporterRecovered, Say("exports succeed again", "exporter", e.name)
	if failure != nil {
		kind, detail = wire.KindEventsExporterDegraded, Because(failure, "exporter", e.name)
	}
	e.hub.mu.Lock()
	defer e.hub.mu.Unlock()
	if e.degraded == (failure != nil) {
		return false
	}
	e.degraded = failure != nil
	e.hub.note(nil, kind, detail)
	return true
}
