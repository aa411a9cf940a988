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

// LookupEventKind finds a kind by its name.
func LookupEventKind(name string) (EventKind, bool) {
	kind, known := eventKindsByName[name]
	return kind, known
}

var eventKindsByName = func() map[string]EventKind {
	byName := make(map[string]EventKind)
	for kind := range NumEventKinds {
		byName[kind.String()] = kind
	}
	return byName
}()

// The kinds. Range over NumEventKinds for them all.
const (
	KindRequestReceived EventKind = iota
	KindRequestQueued
	KindRequestAdmitted
	KindRequestExecutionStarted
	KindRequestProgress
	KindRequestRejected
	KindRequestCompleted
	KindRequestCancelled
	KindRequestTimedOut
	KindRequestFailed

	KindResourceBackendInitStarted
	KindResourceBackendInitCompleted
	KindResourceBackendInitFailed
	KindResourceDeviceSelected
	KindResourceDeviceReady
	KindResourceDeviceDegraded
	KindResourceDeviceUnavailable
	KindResourceDeviceRecovered
	KindResourceDeviceLost
	KindResourceDeviceReset
	KindResourceAllocationCompleted
	KindResourceAllocationFailed
	KindResourceOutOfMemory
	KindResourceMemoryPressureCrossed
	KindResourceMemoryPressureCleared
	KindResourceBackendFallback
	KindResourceCPUFallback
	KindResourceComputeFailure

	KindNodeStarting
	KindNodeAccepting
	KindNodeDegraded
	KindNodeUnavailable
	KindNodeDraining
	KindNodeStageSetChanged
	KindNodeRequestCapacityChanged
	KindNodeLaneCapacityChanged
	KindNodeResourcePressureChanged
	KindNodeModelSetChanged
	KindNodeSessionCapacityChanged
	KindNodeStopped

	KindWeightsRequested
	KindWeightsProgress
	KindWeightsCompleted
	KindWeightsCancelled
	KindWeightsFailed
	KindWeightsCorrupt
	KindWeightsHolderSkipped
	KindWeightsEvicted

	KindDiagnosticWarningRaised
	KindDiagnosticWarningCleared
	KindDiagnosticRecoverableNativeFailure
	KindDiagnosticFallbackApplied
	KindDiagnosticDegradedEntered
	KindDiagnosticDegradedExited
	KindDiagnosticInvariantViolation
	KindDiagnosticFatalNativeFailure

	KindEventsIngressPressure
	KindEventsCoalesced
	KindEventsSampled
	KindEventsDropped
	KindEventsSubscriberLagging
	KindEventsSubscriberDisconnected
	KindEventsReducerError
	KindEventsExporterDegraded
	KindEventsExporterRecovered
	KindEventsSchemaIncompatible
	KindEventsUnknownNativeEvent

	KindPrefillPromptStarted
	KindPrefillStarted
	KindPrefillMediaStarted
	KindPrefillCacheRestoreHit
	KindPrefillCacheRestoreMiss
	KindPrefillCacheRestorePartial
	KindPrefillCacheRestoreError
	KindPrefillProgress
	KindPrefillTokenizationCompleted
	KindPrefillTokenizationFailed
	KindPrefillMediaCompleted
	KindPrefillMediaFailed
	KindPrefillCompleted
	KindPrefillCancelled
	KindPrefillFailed

	KindGenerationStarted
	KindGenerationFirstToken
	KindGenerationStopCondition
	KindGenerationProgress
	KindGenerationCompleted
	KindGenerationCancelled
	KindGenerationTimedOut
	KindGenerationFailed

	KindKVInitStarted
	KindKVInitCompleted
	KindKVInitFailed
	KindKVLookupHit
	KindKVLookupMiss
	KindKVLookupPartial
	KindKVLookupError
	KindKVPrefixRestored
	KindKVCheckpointRestored
	KindKVRecordCompleted
	KindKVRecordFailed
	KindKVImportCompleted
	KindKVImportFailed
	KindKVExportCompleted
	KindKVExportFailed
	KindKVTrim
	KindKVEviction
	KindKVReset
	KindKVPressureCrossed
	KindKVPressureCleared
	KindKVContextNearLimit
	KindKVContextExhausted

	KindOperationAbandoned

	KindStreamGap
	KindStreamSnapshot
	KindStreamHealth

	NumEventKinds
)

var eventKinds = [NumEventKinds]EventKindInfo{
	KindRequestReceived:         {"request.received", ClassState, SeverityDebug, "", false},
	KindRequestQueued:           {"request.queued", ClassState, SeverityDebug, "", false},
	KindRequestAdmitted:         {"request.admitted", ClassState, SeverityDebug, "", false},
	KindRequestExecutionStarted: {"request.execution_started", ClassState, SeverityDebug, "", false},
	KindRequestProgress:         {"request.progress", ClassProgress, SeverityDebug, "", false},
	KindRequestRejected:         {"request.rejected", ClassTerminal, SeverityWarning, OutcomeRejected, false},
	KindRequestCompleted:        {"request.completed", ClassTerminal, SeverityInfo, OutcomeCompleted, false},
	KindRequestCancelled:        {"request.cancelled", ClassTerminal, SeverityInfo, OutcomeCancelled, false},
	KindRequestTimedOut:         {"request.timed_out", ClassTerminal, SeverityWarning, OutcomeTimedOut, false},
	KindRequestFailed:           {"request.failed", ClassTerminal, SeverityError, OutcomeFailed, false},

	KindResourceBackendInitStarted:   {"resource.backend_init_started", ClassState, SeverityInfo, "", false},
	KindResourceBackendInitCompleted: {"resource.backend_init_completed", ClassState, SeverityInfo, "", false},
	KindResourceBackendInitFailed: {"resource.backend_init_failed",
		ClassTerminal, SeverityError, OutcomeFailed, false},
	KindResourceDeviceSelected:      {"resource.device_selected", ClassState, SeverityInfo, "", false},
	KindResourceDeviceReady:         {"resource.device_ready", ClassState, SeverityInfo, "", false},
	KindResourceDeviceDegraded:      {"resource.device_degraded", ClassState, SeverityWarning, "", false},
	KindResourceDeviceUnavailable:   {"resource.device_unavailable", ClassState, SeverityWarning, "", false},
	KindResourceDeviceRecovered:     {"resource.device_recovered", ClassState, SeverityInfo, "", false},
	KindResourceDeviceLost:          {"resource.device_lost", ClassState, SeverityError, "", false},
	KindResourceDeviceReset:         {"resource.device_reset", ClassState, SeverityWarning, "", false},
	KindResourceAllocationCompleted: {"resource.allocation_completed", ClassState, SeverityInfo, "", false},
	KindResourceAllocationFailed: {"resource.allocation_failed",
		ClassTerminal, SeverityError, OutcomeFailed, false},
	KindResourceOutOfMemory:           {"resource.out_of_memory", ClassTerminal, SeverityError, OutcomeFailed, false},
	KindResourceMemoryPressureCrossed: {"resource.memory_pressure_crossed", ClassState, SeverityWarning, "", false},
	KindResourceMemoryPressureCleared: {"resource.memory_pressure_cleared", ClassState, SeverityInfo, "", false},
	KindResourceBackendFallback:       {"resource.backend_fallback", ClassState, SeverityWarning, "", false},
	KindResourceCPUFallback:           {"resource.cpu_fallback", ClassState, SeverityWarning, "", false},
	KindResourceComputeFailure:        {"resource.compute_failure", ClassState, SeverityError, "", false},

	KindNodeStarting:                {"node.starting", ClassState, SeverityInfo, "", false},
	KindNodeAccepting:               {"node.accepting", ClassState, SeverityInfo, "", false},
	KindNodeDegraded:                {"node.degraded", ClassState, SeverityWarning, "", false},
	KindNodeUnavailable:             {"node.unavailable", ClassState, SeverityError, "", false},
	KindNodeDraining:                {"node.draining", ClassState, SeverityInfo, "", false},
	KindNodeStageSetChanged:         {"node.stage_set_changed", ClassState, SeverityInfo, "", false},
	KindNodeRequestCapacityChanged:  {"node.request_capacity_changed", ClassState, SeverityInfo, "", false},
	KindNodeLaneCapacityChanged:     {"node.lane_capacity_changed", ClassState, SeverityInfo, "", false},
	KindNodeResourcePressureChanged: {"node.resource_pressure_changed", ClassState, SeverityInfo, "", false},
	KindNodeModelSetChanged:         {"node.model_set_changed", ClassState, SeverityInfo, "", true},
	KindNodeSessionCapacityChanged:  {"node.session_capacity_changed", ClassState, SeverityInfo, "", true},
	KindNodeStopped:                 {"node.stopped", ClassTerminal, SeverityInfo, OutcomeCompleted, false},

	KindWeightsRequested:     {"weights.requested", ClassState, SeverityInfo, "", false},
	KindWeightsProgress:      {"weights.progress", ClassProgress, SeverityDebug, "", false},
	KindWeightsCompleted:     {"weights.completed", ClassTerminal, SeverityInfo, OutcomeCompleted, false},
	KindWeightsCancelled:     {"weights.cancelled", ClassTerminal, SeverityInfo, OutcomeCancelled, false},
	KindWeightsFailed:        {"weights.failed", ClassTerminal, SeverityError, OutcomeFailed, false},
	KindWeightsCorrupt:       {"weights.corrupt", ClassDiagnostic, SeverityError, "", false},
	KindWeightsHolderSkipped: {"weights.holder_skipped", ClassDiagnostic, SeverityWarning, "", false},
	KindWeightsEvicted:       {"weights.evicted", ClassDiagnostic, SeverityInfo, "", false},

	KindDiagnosticWarningRaised:  {"diagnostic.warning_raised", ClassDiagnostic, SeverityWarning, "", false},
	KindDiagnosticWarningCleared: {"diagnostic.warning_cleared", ClassDiagnostic, SeverityInfo, "", false},
	KindDiagnosticRecoverableNativeFailure: {"diagnostic.recoverable_native_failure",
		ClassDiagnostic, SeverityWarning, "", false},
	KindDiagnosticFallbackApplied: {"diagnostic.fallback_applied",
		ClassDiagnostic, SeverityWarning, "", false},
	KindDiagnosticDegradedEntered: {"diagnostic.degraded_entered",
		ClassDiagnostic, SeverityWarning, "", false},
	KindDiagnosticDegradedExited: {"diagnostic.degraded_exited", ClassDiagnostic, SeverityInfo, "", false},
	KindDiagnosticInvariantViolation: {"diagnostic.invariant_violation",
		ClassDiagnostic, SeverityError, "", false},
	KindDiagnosticFatalNativeFailure: {"diagnostic.fatal_native_failure",
		ClassTerminal, SeverityError, OutcomeFailed, false},

	KindEventsIngressPressure:        {"events.ingress_pressure", ClassState, SeverityWarning, "", false},
	KindEventsCoalesced:              {"events.coalesced", ClassState, SeverityDebug, "", false},
	KindEventsSampled:                {"events.sampled", ClassState, SeverityDebug, "", false},
	KindEventsDropped:                {"events.dropped", ClassState, SeverityWarning, "", false},
	KindEventsSubscriberLagging:      {"events.subscriber_lagging", ClassState, SeverityWarning, "", false},
	KindEventsSubscriberDisconnected: {"events.subscriber_disconnected", ClassState, SeverityWarning, "", false},
	KindEventsReducerError:           {"events.reducer_error", ClassState, SeverityWarning, "", false},
	KindEventsExporterDegraded:       {"events.exporter_degraded", ClassState, SeverityWarning, "", false},
	KindEventsExporterRecovered:      {"events.exporter_recovered", ClassState, SeverityInfo, "", false},
	KindEventsSchemaIncompatible:     {"events.schema_incompatible", ClassState, SeverityWarning, "", false},
	KindEventsUnknownNativeEvent:     {"events.unknown_native_event", ClassState, SeverityWarning, "", false},

	KindPrefillPromptStarted:       {"prefill.prompt_started", ClassState, SeverityInfo, "", true},
	KindPrefillStarted:             {"prefill.started", ClassState, SeverityInfo, "", true},
	KindPrefillMediaStarted:        {"prefill.media_started", ClassState, SeverityInfo, "", true},
	KindPrefillCacheRestoreHit:     {"prefill.cache_restore_hit", ClassState, SeverityInfo, "", true},
	KindPrefillCacheRestoreMiss:    {"prefill.cache_restore_miss", ClassState, SeverityInfo, "", true},
	KindPrefillCacheRestorePartial: {"prefill.cache_restore_partial", ClassState, SeverityInfo, "", true},
	KindPrefillCacheRestoreError:   {"prefill.cache_restore_error", ClassState, SeverityError, "", true},
	KindPrefillProgress:            {"prefill.progress", ClassProgress, SeverityDebug, "", true},
	KindPrefillTokenizationCompleted: {"prefill.tokenization_completed",
		ClassTerminal, SeverityInfo, OutcomeCompleted, true},
	KindPrefillTokenizationFailed: {"prefill.tokenization_failed",
		ClassTerminal, SeverityError, OutcomeFailed, true},
	KindPrefillMediaCompleted: {"prefill.media_completed", ClassTerminal, SeverityInfo, OutcomeCompleted, true},
	KindPrefillMediaFailed:    {"prefill.media_failed", ClassTerminal, SeverityError, OutcomeFailed, true},
	KindPrefillCompleted:      {"prefill.completed", ClassTerminal, SeverityInfo, OutcomeCompleted, true},
	KindPrefillCancelled:      {"prefill.cancelled", ClassTerminal, SeverityInfo, OutcomeCancelled, true},
	KindPrefillFailed:         {"prefill.failed", ClassTerminal, SeverityError, OutcomeFailed, true},

	KindGenerationStarted:       {"generation.started", ClassState, SeverityInfo, "", true},
	KindGenerationFirstToken:    {"generation.first_token", ClassState, SeverityInfo, "", true},
	KindGenerationStopCondition: {"generation.stop_condition", ClassState, SeverityInfo, "", true},
	KindGenerationProgress:      {"generation.progress", ClassProgress, SeverityDebug, "", true},
	KindGenerationCompleted:     {"generation.completed", ClassTerminal, SeverityInfo, OutcomeCompleted, true},
	KindGenerationCancelled:     {"generation.cancelled", ClassTerminal, SeverityInfo, OutcomeCancelled, true},
	KindGenerationTimedOut:      {"generation.timed_out", ClassTerminal, SeverityWarning, OutcomeTimedOut, true},
	KindGenerationFailed:        {"generation.failed", ClassTerminal, SeverityError, OutcomeFailed, true},

	KindKVInitStarted:        {"kv.init_started", ClassState, SeverityInfo, "", true},
	KindKVInitCompleted:      {"kv.init_completed", ClassState, SeverityInfo, "", true},
	KindKVInitFailed:         {"kv.init_failed", ClassState, SeverityError, "", true},
	KindKVLookupHit:          {"kv.lookup_hit", ClassState, SeverityInfo, "", true},
	KindKVLookupMiss:         {"kv.lookup_miss", ClassState, SeverityInfo, "", true},
	KindKVLookupPartial:      {"kv.lookup_partial", ClassState, SeverityInfo, "", true},
	KindKVLookupError:        {"kv.lookup_error", ClassState, SeverityError, "", true},
	KindKVPrefixRestored:     {"kv.prefix_restored", ClassState, SeverityInfo, "", true},
	KindKVCheckpointRestored: {"kv.checkpoint_restored", ClassState, SeverityInfo, "", true},
	KindKVRecordCompleted:    {"kv.record_completed", ClassState, SeverityInfo, "", true},
	KindKVRecordFailed:       {"kv.record_failed", ClassState, SeverityError, "", true},
	KindKVImportCompleted:    {"kv.import_completed", ClassState, SeverityInfo, "", true},
	KindKVImportFailed:       {"kv.import_failed", ClassState, SeverityError, "", true},
	KindKVExportCompleted:    {"kv.export_completed", ClassState, SeverityInfo, "", true},
	KindKVExportFailed:       {"kv.export_failed", ClassState, SeverityError, "", true},
	KindKVTrim:               {"kv.trim", ClassState, SeverityInfo, "", true},
	KindKVEviction:           {"kv.eviction", ClassState, SeverityInfo, "", true},
	KindKVReset:              {"kv.reset", ClassState, SeverityInfo, "", true},
	KindKVPressureCrossed:    {"kv.pressure_crossed", ClassState, SeverityWarning, "", true},
	KindKVPressureCleared:    {"kv.pressure_cleared", ClassState, SeverityInfo, "", true},
	KindKVContextNearLimit:   {"kv.context_near_limit", ClassState, SeverityWarning, "", true},
	KindKVContextExhausted:   {"kv.context_exhausted", ClassTerminal, SeverityError, OutcomeFailed, true},

	KindOperationAbandoned: {"operation.abandoned", ClassTerminal, SeverityWarning, OutcomeUnknown, false},

	KindStreamGap:      {"stream.gap", ClassDiagnostic, SeverityWarning, "", false},
	KindStreamSnapshot: {"stream.snapshot", ClassState, SeverityInfo, "", false},
	KindStreamHealth:   {"stream.health", ClassDiagnostic, SeverityInfo, "", false},
}
