package wire

import "strings"

// EventKind is a row of the table of kinds. Only its name travels.
type EventKind uint8

// EventKindInfo is all that a kind fixes.
type EventKindInfo struct {
	Name        string // family.what
	Class       Class
	Severity    Severity     // unless the event gives its own
	Outcome     EventOutcome // of a terminal kind
	Application bool         // clients emit it; the worker emits the others
}

// Family returns the part of the name before the dot.
func (i *EventKindInfo) Family() string {
	family, _, _ := strings.Cut(i.Name, ".")
	return family
}

// Info returns the kind's row, which must not be changed.
func (k EventKind) Info() *EventKindInfo { return &eventKinds[k] }

func (k EventKind) String() string { return eventKinds[k].Name }

// MaxEventKinds is the length of an array that has an element for each kind.
const MaxEventKinds = 128

// The table is filled as the package starts, and never changes afterwards.
var (
	NumEventKinds    EventKind // range over it for all the kinds
	eventKinds       [MaxEventKinds]EventKindInfo
	eventKindsByName = make(map[string]EventKind)
)

func addKind(name string, class Class, severity Severity, outcome EventOutcome) EventKind {
	kind := NumEventKinds
	NumEventKinds++
	eventKinds[kind] = EventKindInfo{Name: name, Class: class, Severity: severity, Outcome: outcome}
	eventKindsByName[name] = kind
	return kind
}

func state(name string, s Severity) EventKind { return addKind(name, ClassState, s, "") }

func diagnostic(name string, s Severity) EventKind { return addKind(name, ClassDiagnostic, s, "") }

func progress(name string) EventKind { return addKind(name, ClassProgress, SeverityDebug, "") }

func terminal(name string, o EventOutcome) EventKind {
	return addKind(name, ClassTerminal, severities[o], o)
}

var severities = map[EventOutcome]Severity{
	OutcomeCompleted: SeverityInfo, OutcomeCancelled: SeverityInfo, OutcomeFailed: SeverityError,
	OutcomeRejected: SeverityWarning, OutcomeTimedOut: SeverityWarning, OutcomeUnknown: SeverityWarning,
}

// The kinds that the worker emits.
var (
	KindRequestReceived         = state("request.received", SeverityDebug)
	KindRequestQueued           = state("request.queued", SeverityDebug)
	KindRequestAdmitted         = state("request.admitted", SeverityDebug)
	KindRequestExecutionStarted = state("request.execution_started", SeverityDebug)
	KindRequestProgress         = progress("request.progress")
	KindRequestRejected         = terminal("request.rejected", OutcomeRejected)
	KindRequestCompleted        = terminal("request.completed", OutcomeCompleted)
	KindRequestCancelled        = terminal("request.cancelled", OutcomeCancelled)
	KindRequestTimedOut         = terminal("request.timed_out", OutcomeTimedOut)
	KindRequestFailed           = terminal("request.failed", OutcomeFailed)

	KindResourceBackendInitStarted    = state("resource.backend_init_started", SeverityInfo)
	KindResourceBackendInitCompleted  = state("resource.backend_init_completed", SeverityInfo)
	KindResourceBackendInitFailed     = terminal("resource.backend_init_failed", OutcomeFailed)
	KindResourceDeviceSelected        = state("resource.device_selected", SeverityInfo)
	KindResourceDeviceReady           = state("resource.device_ready", SeverityInfo)
	KindResourceDeviceDegraded        = state("resource.device_degraded", SeverityWarning)
	KindResourceDeviceUnavailable     = state("resource.device_unavailable", SeverityWarning)
	KindResourceDeviceRecovered       = state("resource.device_recovered", SeverityInfo)
	KindResourceDeviceLost            = state("resource.device_lost", SeverityError)
	KindResourceDeviceReset           = state("resource.device_reset", SeverityWarning)
	KindResourceAllocationCompleted   = state("resource.allocation_completed", SeverityInfo)
	KindResourceAllocationFailed      = terminal("resource.allocation_failed", OutcomeFailed)
	KindResourceOutOfMemory           = terminal("resource.out_of_memory", OutcomeFailed)
	KindResourceMemoryPressureCrossed = state("resource.memory_pressure_crossed", SeverityWarning)
	KindResourceMemoryPressureCleared = state("resource.memory_pressure_cleared", SeverityInfo)
	KindResourceBackendFallback       = state("resource.backend_fallback", SeverityWarning)
	KindResourceCPUFallback           = state("resource.cpu_fallback", SeverityWarning)
	KindResourceComputeFailure        = state("resource.compute_failure", SeverityError)

	KindNodeStarting                = state("node.starting", SeverityInfo)
	KindNodeAccepting               = state("node.accepting", SeverityInfo)
	KindNodeDegraded                = state("node.degraded", SeverityWarning)
	KindNodeUnavailable             = state("node.unavailable", SeverityError)
	KindNodeDraining                = state("node.draining", SeverityInfo)
	KindNodeStageSetChanged         = state("node.stage_set_changed", SeverityInfo)
	KindNodeRequestCapacityChanged  = state("node.request_capacity_changed", SeverityInfo)
	KindNodeLaneCapacityChanged     = state("node.lane_capacity_changed", SeverityInfo)
	KindNodeResourcePressureChanged = state("node.resource_pressure_changed", SeverityInfo)
	KindNodeStopped                 = terminal("node.stopped", OutcomeCompleted)

	KindWeightsRequested     = state("weights.requested", SeverityInfo)
	KindWeightsProgress      = progress("weights.progress")
	KindWeightsCompleted     = terminal("weights.completed", OutcomeCompleted)
	KindWeightsCancelled     = terminal("weights.cancelled", OutcomeCancelled)
	KindWeightsFailed        = terminal("weights.failed", OutcomeFailed)
	KindWeightsCorrupt       = diagnostic("weights.corrupt", SeverityError)
	KindWeightsHolderSkipped = diagnostic("weights.holder_skipped", SeverityWarning)
	KindWeightsEvicted       = diagnostic("weights.evicted", SeverityInfo)

	KindDiagnosticWarningRaised            = diagnostic("diagnostic.warning_raised", SeverityWarning)
	KindDiagnosticWarningCleared           = diagnostic("diagnostic.warning_cleared", SeverityInfo)
	KindDiagnosticRecoverableNativeFailure = diagnostic("diagnostic.recoverable_native_failure", SeverityWarning)
	KindDiagnosticFallbackApplied          = diagnostic("diagnostic.fallback_applied", SeverityWarning)
	KindDiagnosticDegradedEntered          = diagnostic("diagnostic.degraded_entered", SeverityWarning)
	KindDiagnosticDegradedExited           = diagnostic("diagnostic.degraded_exited", SeverityInfo)
	KindDiagnosticInvariantViolation       = diagnostic("diagnostic.invariant_violation", SeverityError)
	KindDiagnosticFatalNativeFailure       = terminal("diagnostic.fatal_native_failure", OutcomeFailed)

	KindEventsIngressPressure        = state("events.ingress_pressure", SeverityWarning)
	KindEventsCoalesced              = state("events.coalesced", SeverityDebug)
	KindEventsSampled                = state("events.sampled", SeverityDebug)
	KindEventsDropped                = state("events.dropped", SeverityWarning)
	KindEventsSubscriberLagging      = state("events.subscriber_lagging", SeverityWarning)
	KindEventsSubscriberDisconnected = state("events.subscriber_disconnected", SeverityWarning)
	KindEventsReducerError           = state("events.reducer_error", SeverityWarning)
	KindEventsExporterDegraded       = state("events.exporter_degraded", SeverityWarning)
	KindEventsExporterRecovered      = state("events.exporter_recovered", SeverityInfo)
	KindEventsSchemaIncompatible     = state("events.schema_incompatible", SeverityWarning)
	KindEventsUnknownNativeEvent     = state("events.unknown_native_event", SeverityWarning)

	KindOperationAbandoned = terminal("operation.abandoned", OutcomeUnknown)

	KindStreamGap      = diagnostic("stream.gap", SeverityWarning)
	KindStreamSnapshot = state("stream.snapshot", SeverityInfo)
	KindStreamHealth   = diagnostic("stream.health", SeverityInfo)
)

// The kinds that applications emit are known only by their names.
func init() {
	for _, kind := range []EventKind{
		state("node.model_set_changed", SeverityInfo),
		state("node.session_capacity_changed", SeverityInfo),

		state("prefill.prompt_started", SeverityInfo),
		state("prefill.started", SeverityInfo),
		state("prefill.media_started", SeverityInfo),
		state("prefill.cache_restore_hit", SeverityInfo),
		state("prefill.cache_restore_miss", SeverityInfo),
		state("prefill.cache_restore_partial", SeverityInfo),
		state("prefill.cache_restore_error", SeverityError),
		progress("prefill.progress"),
		terminal("prefill.tokenization_completed", OutcomeCompleted),
		terminal("prefill.tokenization_failed", OutcomeFailed),
		terminal("prefill.media_completed", OutcomeCompleted),
		terminal("prefill.media_failed", OutcomeFailed),
		terminal("prefill.completed", OutcomeCompleted),
		terminal("prefill.cancelled", OutcomeCancelled),
		terminal("prefill.failed", OutcomeFailed),

		state("generation.started", SeverityInfo),
		state("generation.first_token", SeverityInfo),
		state("generation.stop_condition", SeverityInfo),
		progress("generation.progress"),
		terminal("generation.completed", OutcomeCompleted),
		terminal("generation.cancelled", OutcomeCancelled),
		terminal("generation.timed_out", OutcomeTimedOut),
		terminal("generation.failed", OutcomeFailed),

		state("kv.init_started", SeverityInfo),
		state("kv.init_completed", SeverityInfo),
		state("kv.init_failed", SeverityError),
		state("kv.lookup_hit", SeverityInfo),
		state("kv.lookup_miss", SeverityInfo),
		state("kv.lookup_partial", SeverityInfo),
		state("kv.lookup_error", SeverityError),
		state("kv.prefix_restored", SeverityInfo),
		state("kv.checkpoint_restored", SeverityInfo),
		state("kv.record_completed", SeverityInfo),
		state("kv.record_failed", SeverityError),
		state("kv.import_completed", SeverityInfo),
		state("kv.import_failed", SeverityError),
		state("kv.export_completed", SeverityInfo),
		state("kv.export_failed", SeverityError),
		state("kv.trim", SeverityInfo),
		state("kv.eviction", SeverityInfo),
		state("kv.reset", SeverityInfo),
		state("kv.pressure_crossed", SeverityWarning),
		state("kv.pressure_cleared", SeverityInfo),
		state("kv.context_near_limit", SeverityWarning),
		terminal("kv.context_exhausted", OutcomeFailed),
	} {
		eventKinds[kind].Application = true
	}
}
