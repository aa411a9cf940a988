package wire

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	goflag "flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/tensor"
)

// goldenPath holds the client protocol as this package encodes it.
// python/tests/test_golden.py plays the worker's frames in it to the Python
// client, and compares what that sends with the rest.
const goldenPath = "testdata/golden.jsonl"

var update = goflag.Bool("update", false, "rewrite "+goldenPath)

type goldenFrame struct {
	label string
	frame Frame
}

// goldenFrames is one conversation of a client with its worker b, and then with
// a, whose bytes it was reading when b went.
func goldenFrames() []goldenFrame {
	var one, rows, two Table
	one.AddName("x")
	one.AddSpec(tensor.F32, []int64{2}, 0)
	for i, name := range []string{"x", "é.0", "é.1"} {
		rows.AddName(name)
		rows.AddSpec(tensor.I16, []int64{1, 3}, Flags(i/2)*Joined)
	}
	for _, name := range []string{"x", "y"} {
		two.AddName(name)
		two.AddSpec(tensor.U8, []int64{2, 1}, 0)
	}
	at := func(segment uint32, offsets ...int64) Places {
		places := Places{}.Resize(len(offsets))
		for i, offset := range offsets {
			places.Set(i, segment, offset)
		}
		return places
	}
	metadata, _ := EncodeMetadata(map[string]string{"request": "7"})
	loops := Indices{Depth: 2, At: [MaxLoopDepth]uint32{1, 2}}
	parcels := []Parcel{{Delivery: Delivery{ID: 16, Table: one, Places: at(1, 64)}, Axis: 1, Continues: true}, {Resident: Resident{3, 0, 1}}}
	attempt := Attempt{"b/8000000000-1", 2}
	inbox := []Pass{{To: []string{"b/inbox"}, Table: one}}

	return []goldenFrame{
		{"hello", &Hello{Version: Version, Name: "golden", PID: 4242, Worker: "b"}},
		{"welcome", &Welcome{Version: Version, Name: "b", Generation: 1<<63 + 7, DeviceUUID: "GPU-1"}},
		{"inspect", &Inspect{ID: 1}},
		{"status", &Reply{ID: 1, Body: []byte(`{"name":"b"}`)}},
		{"purge", &Purge{ID: 2, Address: "b/inbox"}},
		{"purged", &Reply{ID: 2, Count: 3}},
		{"drop", &Drop{ID: 3, Address: "b/kv"}},
		{"no key", &Reply{ID: 3, Error: Error{NotFound, "no such key"}}},

		{"send", &Send{ID: 4, NoWait: true, WantDone: true, Passes: []Pass{
			{To: []string{"b/inbox", "c/inbox"}, Key: "kv", TTL: 1_500_000, Table: rows, Metadata: metadata},
		}}},
		{"writable segment", &Segment{ID: 1, Size: 8192, Writable: true}},
		{"reserved", &Reserved{ID: 4, Places: at(1, 64, 256, 262)}},
		{"commit", &Commit{ID: 4}},
		{"lend", &Lend{ID: 9, Segment: 1, Offset: 4096, Size: 1024}},
		{"accepted", &Progress{ID: 4, Step: Accepted}},
		{"cancel", &Cancel{ID: 4}},
		{"done", &Progress{ID: 4, Step: Done, Failures: []Failure{
			{Route: 1, Unknown: true, Error: Error{Lost, "c went"}},
			{Route: 2, Error: Error{Expired, "too late"}},
		}}},
		{"send in lease", &Send{ID: 5, Passes: inbox, WantDone: true, Lease: 9, Offset: 4096, End: 4160}},
		{"refused", &Progress{ID: 5, Step: Done, Error: Error{Invalid, "not so"}}},
		{"recall", &Recall{}},
		{"return", &Return{Lease: 9}},

		{"reserve", &Reserve{ID: 6, Table: one}},
		{"reservation", &Reserved{ID: 6, Places: at(1, 512), Delivery: 11}},
		{"send reservation", &Send{ID: 6, Passes: inbox, WantDone: true, Keep: true}},
		{"give up", &Cancel{ID: 6, UnlessAccepted: true}},
		{"full", &Progress{ID: 6, Step: Done, Failures: []Failure{{Error: Error{Full, "no room"}}}}},
		{"release reservation", &Release{Delivery: 11}},
		{"reserve again", &Reserve{ID: 7, Table: one}},
		{"second reservation", &Reserved{ID: 7, Places: at(1, 576), Delivery: 12}},
		{"abort", &Abort{ID: 7}},
		{"release aborted", &Release{Delivery: 12}},

		{"recv", &Recv{ID: 8, Channel: "inbox", Max: 2}},
		{"source", &Source{ID: 5, Name: "a", Generation: 88}},
		{"peer's segment", &Segment{Source: 5, ID: 2, Size: 8192}},
		{"deliver", &Deliver{ID: 8, Passes: []Delivery{
			{ID: 13, Table: two, Places: at(2, 1024, 2048), Metadata: metadata, Redelivered: true, Source: 5, Shipment: 21},
			{ID: 14},
		}}},
		{"fail", &End{Delivery: 14, Verdict: Fail, Reason: "why"}},
		{"release all", &Release{Delivery: 14}},
		{"release one", &Release{Delivery: 13, Positions: []uint32{0}}},
		{"requeue", &End{Delivery: 13, Verdict: Requeue}},
		{"retire", &Retire{Source: 5, ID: 2}},
		{"other source", &Source{ID: 6, Name: "c", Generation: 99}},
		{"source gone", &SourceGone{ID: 6}},
		{"unwanted", &Deliver{ID: 3, Passes: []Delivery{{ID: 15}}}},
		{"undo", &Cancel{ID: 3, Undo: true}},
		{"note", &Note{Text: "slow"}},
		{"fetch", &Fetch{ID: 9, Address: "a/kv", Names: []string{"x"}, Wait: true}},
		{"bye", &Bye{Error: Error{Closed, "it is stopping"}}},
		{"leave", &Leave{}},
		{"hello to the owner", &Hello{Version: Version, Name: "golden", PID: 4242, Worker: "a"}},
		{"adopt", &Adopt{ID: 13, Generation: 88, Source: 5, Shipment: 21, Delivery: 13, Released: []uint32{0}}},
		{"adopted", &Reply{ID: 13}},
		{"release adopted", &Release{Delivery: 13}},

		{"import", &Import{ID: 10, Handle: []byte{1, 2, 3}, Event: true, DeviceUUID: "GPU-1"}},
		{"pull", &Pull{ID: 12, Send: 11, Event: 10, Ranges: Ranges{}.Add(Range{Position: 8, Import: 9, Offset: 256, Size: 4096})}},
		{"unimport", &Unimport{ID: 13, Import: 9}},

		{"subscribe", &Subscribe{Version: Version, Worker: "b", Cursor: "0000000000005eed-42", Follow: true, FromNow: true}},
		{"events", &Events{Lines: []byte(`{"seq":43}` + "\n")}},
		{"begin", &Begin{ID: 14, Operation: 2, Parent: 1}},
		{"emit", &Emit{ID: 15, Operation: 2, Kind: "prefill.progress", Severity: SeverityInfo, Subjects: []Subject{{"request", "7"}}, Summary: "half", Reason: "why", Done: 1, Total: 2}},
		{"conclude", &Conclude{ID: 16, Operation: 2, Cancel: true}},

		{"deploy", &Deploy{ID: 17, Source: []byte("name: g")}},
		{"undeploy", &Undeploy{ID: 18, Graph: "g"}},
		{"submit", &Submit{ID: 19, Graph: "g", Params: []byte{0, 255}, Steer: []string{"main"}, Timings: true}},
		{"submitted", &Submitted{ID: 19, Request: "b-8000-1"}},
		{"turn", &Turn{ID: 19, Partition: "main", After: "prefill"}},
		{"steer", &Steer{ID: 19, Partition: "main", Walk: "decode", Drop: []string{"x"}}},
		{"output", &Output{ID: 19, Name: "x", Node: "n", Walk: "decode", Loops: loops, Repeats: true, Parcels: parcels[:1]}},
		{"timed", &Timed{ID: 19, Nodes: []NodeTime{{"n", 1, 2, 3, 4}}}},
		{"attach", &Attach{ID: 20, Graph: "g", Nodes: []Offer{{"n", 64}}}},
		{"work", &Work{
			ID: 20, Number: 1, Node: 2, Parcels: parcels, Inputs: []Input{{Parcels: 2, Final: true, Overlap: 1}, {Run: 3, Output: 1}},
			Tasks: []Task{{Request: "b-8000-1", Run: 4, New: true, Params: []byte{0}, Loops: loops, Stage: 1, StageOnStop: 2, Keep: 6}},
		}},
		{"complete", &Complete{ID: 20, Number: 1, Compute: 1000, Results: []TaskResult{{Stops: []string{"l"}, Counts: []uint32{2, 0}, Staged: 1}, {Outcome: TaskFailed, Reason: "why"}}}},
		{"stage", &Stage{ID: 20, Residents: []Resident{{4, 1, 2}}}},
		{"forget", &Forget{ID: 20, Residents: []Resident{{4, 1, 2}}, Requests: []string{"b-8000-1"}}},
		{"detached", &Detached{ID: 20, Error: Error{Closed, "it was removed"}}},

		{"weights", &Weights{ID: 21, Hash: strings.Repeat("5e", 32), Runner: "llm-1"}},
		{"deliver weights", &Deliver{ID: 21, Passes: []Delivery{{ID: 17}}, Header: "{}"}},

		{"job", &Job{ID: 22, Demand: Demand{Channel: "c", Labels: [][]string{{"gpu", "big"}, {"cpu"}}, Exclude: []string{"spot"}}, Attempts: 2, NoWait: true, Patience: 1000, Keep: 2000}},
		{"job news", &JobNews{ID: 22, Body: []byte("{}"), Last: true, Parcels: parcels[:1]}},
		{"job query", &JobQuery{ID: 23, Job: attempt.Job, Logs: true, After: 7, Cancel: Gracefully}},
		{"enlist", &Enlist{ID: 24, Channel: "c", Labels: []string{"big"}, Mandatory: []string{"eu"}, Limit: 4, Runner: "b/llm#1"}},
		{"assign", &Assign{ID: 24, Attempt: attempt, Graph: "g", Parcels: parcels[:1]}},
		{"job report", &JobReport{Attempt: attempt, Phase: Failed, Error: Error{Rejected, "why"}, Progress: JobProgress{"job", 1, 2}, Step: JobProgress{"s", 3, 4}, Logs: []LogLine{{Text: "hi"}}}},
		{"job result", &JobResult{Attempt: attempt}},
		{"halt", &Halt{ID: 24, Attempt: attempt, Urge: AtOnce}},
	}
}

// goldenLines returns the file's objects: constants, dtypes, codes and frames.
func goldenLines(t *testing.T) (lines []any) {
	type object = map[string]any
	for _, constants := range []object{
		{"VERSION": Version, "MIN_VERSION": MinVersion},
		{"ACCEPTED": Accepted, "DONE": Done},
		{"FINISH": Finish, "FAIL": Fail, "REQUEUE": Requeue, "ABANDON": Abandon},
		{"TASK_DONE": TaskDone, "TASK_FAILED": TaskFailed, "TASK_NOT_YET": TaskNotYet, "TASK_SKIPPED": TaskSkipped, "MAX_PARAMS": MaxParams},
		{"COMPLETED": Completed, "FAILED": Failed, "INTERRUPTED": Interrupted, "GRACEFULLY": Gracefully, "AT_ONCE": AtOnce},
		{"ALIGN": arena.Align, "JOINED": int(Joined) << 16},
		{"MAX_FRAME": MaxFrame, "MAX_FILES": MaxFiles, "MAX_DESCRIPTION": MaxDescription, "MAX_REASON": MaxReason, "MAX_WEIGHTS_HEADER": MaxWeightsHeader},
		{"MAX_TENSORS": MaxTensors, "MAX_PASSES": MaxPasses, "MAX_RANK": tensor.MaxRank, "MAX_WORKER_NAME": MaxWorkerName},
	} {
		lines = append(lines, object{"constants": constants})
	}
	for d := tensor.Bool; d.Bits() > 0; d++ {
		lines = append(lines, object{"dtype": []any{uint8(d), d.String(), d.Bits()}})
	}
	lines = append(lines, object{"codes": []Code{
		Invalid, Full, TooLarge, NoMemory, NotFound, Unreachable, Lost, Cancelled,
		Expired, Purged, Rejected, Stale, Closed, Device, Busy, WrongWorker, Unavailable, Internal,
	}})
	for _, g := range goldenFrames() {
		encoded := Append(nil, g.frame)
		var values any
		require.NoError(t, msgpack.Unmarshal(encoded, &values))
		lines = append(lines, struct {
			Frame  string `json:"frame"`
			Kind   string `json:"kind"`
			Values any    `json:"values"`
			Hex    string `json:"hex"`
		}{g.label, Name(g.frame), spellBytes(values), hex.EncodeToString(encoded)})
	}
	return lines
}

// spellBytes replaces each byte string by {"bin": its hex}.
func spellBytes(value any) any {
	switch value := value.(type) {
	case []byte:
		return map[string]string{"bin": hex.EncodeToString(value)}
	case []any:
		for i := range value {
			value[i] = spellBytes(value[i])
		}
	}
	return value
}

func TestGoldenFile(t *testing.T) {
	var want bytes.Buffer
	for _, line := range goldenLines(t) {
		require.NoError(t, json.NewEncoder(&want).Encode(line))
	}
	if *update {
		require.NoError(t, os.WriteFile(goldenPath, want.Bytes(), 0o644))
	}
	got, err := os.ReadFile(goldenPath)
	require.NoError(t, err)
	require.Equal(t, strings.Split(want.String(), "\n"), strings.Split(string(got), "\n"),
		"if the protocol has grown, run `go test ./internal/wire -run Golden -update`, and then the Python tests")
}

func TestGoldenFramesDecodeAndCoverTheClientProtocol(t *testing.T) {
	seen := make(map[string]bool)
	for _, name := range []string{ // between workers, and from operators
		"PeerHello", "Envelope", "Ship", "Shipped", "Revoke", "Leaving", "Mail",
		"Control", "Survey", "Advert", "JobOffer", "JobAck", "Reload", "SeekWeights", "HaveWeights", "GrantWeights", "WeightsProgress", "DoubtWeights",
	} {
		seen[name] = true
	}
	for _, g := range goldenFrames() {
		// Printing makes nil and empty slices equal, as they are on the wire.
		require.Equal(t, fmt.Sprintf("%+v", g.frame), fmt.Sprintf("%+v", decode(t, Append(nil, g.frame))), g.label)
		seen[Name(g.frame)] = true
	}
	for _, f := range samples() {
		require.True(t, seen[Name(f)], "no golden frame is a %s", Name(f))
	}
}
