package wire

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/tensorferry/tensorferry/arena"
	records "github.com/tensorferry/tensorferry/internal/testutil/record"
	"github.com/tensorferry/tensorferry/tensor"
)

// goldenPath holds the protocol as this package encodes it. `make api` rewrites it.
// python/tests/test_golden.py plays the worker's lines of "frame" to the Python
// client, and compares what that sends with the rest of them.
const goldenPath = "testdata/golden.jsonl"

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
		{"hello", &Hello{Version: Version, Name: "golden", PID: 4242, Worker: "b", Rings: true, Brief: true}},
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
		{"hello to the owner", &Hello{Version: Version, Name: "golden", PID: 4242, Worker: "a", Rings: true, Brief: true}},
		{"adopt", &Adopt{ID: 13, Generation: 88, Source: 5, Shipment: 21, Delivery: 13, Released: []uint32{0}}},
		{"adopted", &Reply{ID: 13}},
		{"release adopted", &Release{Delivery: 13}},

		{"import", &Import{ID: 10, Handle: []byte{1, 2, 3}, Event: true, DeviceUUID: "GPU-1"}},
		{"pull", &Pull{ID: 12, Send: 11, Event: 10, Ranges: Ranges{}.Add(Range{Position: 8, Import: 9, Offset: 256, Size: 4096})}},
		{"unimport", &Unimport{ID: 13, Import: 9}},

		{"explain", &Explain{ID: 25, Send: 4}},
		{"hurry", &Hurry{ID: 4}},
		{"soon", &Soon{ID: 4}},

		{"open queue", &OpenQueue{ID: 1, Capacity: 8, Joinable: true}},
		{"queue call", &QueueCall{ID: 26, Queue: "tensorferry.Queue:5eed-1", Verb: QueueReserve, Slot: "s"}},
		{"cache call", &CacheCall{ID: 27, Cache: "m", Verb: CacheGet, Keys: [][]byte{{0xFF}, []byte("k")}}},
		{"cache put", &CachePut{Cache: "m", Keys: [][]byte{{0xFF}, []byte("k")}, Sent: []byte{0, 1}}},

		{"exists", &Exists{ID: 28, Address: "a/kv"}},
		{"list keys", &ListKeys{ID: 29, Prefix: "k", After: "kv"}},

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
		{"account", &Account{ID: 19, Nodes: []NodeTime{{"n", 1, 2, 3, 4}}, Usage: Usage{[]TokenCount{{"n.x", 5}}, []StreamUsage{{"m.x", 5, 4}}, []Resource{{"kv", []byte{0}}}}}},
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

		{"job", &Job{ID: 22, Demand: Demand{Channel: "c", Labels: [][]string{{"gpu", "big"}, {"cpu"}}, Exclude: []string{"spot"}}, Attempts: 2, NoWait: true, Patience: 1000, Keep: 2000, Run: "r", Secrets: []Secret{{"TOKEN", "value"}}}},
		{"job news", &JobNews{ID: 22, Body: []byte("{}"), Last: true, Parcels: parcels[:1]}},
		{"job query", &JobQuery{ID: 23, Job: attempt.Job, Logs: true, After: 7, Cancel: Gracefully}},
		{"enlist", &Enlist{ID: 24, Channel: "c", Labels: []string{"big"}, Mandatory: []string{"eu"}, Limit: 4, Runner: "b/llm#1"}},
		{"assign", &Assign{ID: 24, Attempt: attempt, Graph: "g", Parcels: parcels[:1]}},
		{"job report", &JobReport{Attempt: attempt, Phase: Failed, Error: Error{Rejected, "why"}, Progress: JobProgress{"job", 1, 2}, Step: JobProgress{"s", 3, 4}, Logs: []LogLine{{Text: "hi"}}}},
		{"job result", &JobResult{Attempt: attempt}},
		{"halt", &Halt{ID: 24, Attempt: attempt, Urge: AtOnce}},
		{"fork", &Fork{Last: 13}},
	}
}

// goldenPeerFrames are those between workers, and from operators.
func goldenPeerFrames() []goldenFrame {
	var table Table
	table.AddName("x")
	table.AddSpec(tensor.F32, []int64{2}, 0)
	places := Places{}.Resize(1)
	places.Set(0, 3, 64)
	metadata, _ := EncodeMetadata(map[string]string{"request": "7"})
	local := Delivery{ID: 21, Table: table, Places: places, Metadata: metadata}
	remote := Delivery{ID: 22, Table: table, Key: 9, Inline: []byte{1, 2, 3, 4, 5, 6, 7, 8}}
	attempt, hash := Attempt{"b/8000000000-1", 2}, strings.Repeat("5e", 32)
	group := RunnerGroup{Channel: "c", Labels: []string{"big"}, Mandatory: []string{"eu"}, Free: 4, Trouble: "why", Warm: 1}

	return []goldenFrame{
		{"cache have", &CacheHave{ID: 5, Cache: "m", Known: true, Present: []byte{1, 0}, Cleared: 2}},
		{"cache grant", &CacheGrant{ID: 5, Passes: []Delivery{local}}},
		{"control status", &Control{Version: Version, Worker: "b", Verb: VerbStatus}},
		{"control drain", &Control{Version: Version, Worker: "b", Verb: VerbDrain, Timeout: 30_000_000}},
		{"control reload", &Control{Version: Version, Worker: "b", Verb: VerbReload, Drain: true}},
		{"control reload-peer", &Control{Version: Version, Worker: "b", Verb: VerbReloadPeer, Timeout: 1000, Drain: true, Peer: "a"}},
		{"reload", &Reload{ID: 2, Worker: "a", Timeout: 1000, Drain: true}},

		{"peer hello", &PeerHello{Version: Version, Name: "a", Generation: 88, Link: 1<<63 + 5, Key: []byte{1, 2, 3}}},
		{"envelope", &Envelope{Version: Version, Link: 1<<63 + 5, From: 88, To: 99, Seq: 7, Ack: 6}},
		{"ship", &Ship{Channel: "inbox", TTL: 1_500_000, Pass: local}},
		{"ship an input to another host", &Ship{Channel: "c", Pass: remote, NoWait: true, Job: attempt}},
		{"ship a result", &Ship{Pass: local, Job: attempt, Result: true}},
		{"shipped", &Shipped{Shipment: 21, Step: Done, Error: Error{Rejected, "why"}}},
		{"revoke", &Revoke{Shipment: 22}},
		{"leaving", &Leaving{}},
		{"crowded", &Crowded{Channel: "inbox", Crowded: true}},
		{"holders", &Holders{Top: []Holder{{"client c (pid 7)", 2, 4096, 1_500_000}}}},

		{"deploy with a placement", &Deploy{ID: 3, Source: []byte("name: g"), Instance: 11, Replace: true, Placement: Placement{Workers: []string{"a", "b"}, Takers: []string{"c"}}}},
		{"deploy with layers", &Deploy{ID: 3, Source: []byte("name: g"), Instance: 11, Placement: Placement{Layers: []int{10, 20}}}},
		{"mail", &Mail{Instance: 11, Parcels: []Parcel{{Delivery: local, Axis: 1}}, Letter: Letter{
			Kind: LetterEdge, Request: Handle{Conductor: 1, Generation: 88, Number: 2}, Walk: 3, Pass: 4, Index: 5,
			Loops: Indices{Depth: 2, At: [MaxLoopDepth]uint32{1, 2}}, Count: 6, Flag: true, Shard: Shard{Part: 1, Parts: 2, Shapes: 7},
			Numbers: []uint64{8, 9}, Body: []byte{0, 255}, Error: Error{Lost, "c went"},
		}}},

		{"seek weights", &SeekWeights{ID: 4, Hash: hash}},
		{"have weights", &HaveWeights{ID: 4, Hash: hash, Stock: StockHeld}},
		{"weights progress", &WeightsProgress{ID: 5, Hash: hash, Done: 1, Total: 8}},
		{"grant weights", &GrantWeights{ID: 5, Hash: hash, Pass: local, Header: "{}"}},
		{"refuse weights", &GrantWeights{ID: 6, Hash: hash, Error: Error{NotFound, "it was evicted"}}},
		{"doubt weights", &DoubtWeights{Hash: hash}},

		{"survey", &Survey{Round: 7}},
		{"advert", &Advert{
			Round: 7, Labels: []string{"gpu"}, Mandatory: []string{"eu"}, Draining: true, Free: 256,
			Groups: []RunnerGroup{group}, Graphs: []string{"g"}, Listening: []RunnerGroup{{Channel: "inbox"}},
		}},
		{"advert to itself", &Advert{Round: 8, Finishing: true}},
		{"job offer", &JobOffer{Attempt: attempt, Demand: Demand{Graph: "g", Labels: [][]string{{"gpu"}}, Exclude: []string{"spot"}}, Tried: []string{"c"}, Keep: 2000}},
		{"job ack", &JobAck{Attempt: attempt, Error: Error{Full, "no room"}, Next: "d", Plain: true}},
		{"job secrets", &JobSecrets{Attempt: attempt, Secrets: []Secret{{"TOKEN", "value"}}}},
	}
}

// goldenLines returns the file's objects: constants, dtypes, codes and frames.
func goldenLines(t *testing.T) (lines []any) {
	type object = map[string]any
	for _, constants := range []object{
		{"VERSION": Version, "MIN_VERSION": MinVersion},
		{"ACCEPTED": Accepted, "DONE": Done},
		{"FINISH": Finish, "FAIL": Fail, "REQUEUE": Requeue, "ABANDON": Abandon},
		{"TASK_DONE": TaskDone, "TASK_FAILED": TaskFailed, "TASK_NOT_YET": TaskNotYet, "TASK_SKIPPED": TaskSkipped, "MAX_PARAMS": MaxParams, "MAX_RESOURCES": MaxResources, "MAX_RESOURCE_BYTES": MaxResourceBytes},
		{"COMPLETED": Completed, "FAILED": Failed, "INTERRUPTED": Interrupted, "GRACEFULLY": Gracefully, "AT_ONCE": AtOnce},
		{"QUEUE_SIZE": QueueSize, "QUEUE_RESERVE": QueueReserve, "QUEUE_GIVE_BACK": QueueGiveBack, "QUEUE_TASK_DONE": QueueTaskDone, "QUEUE_JOIN": QueueJoin, "QUEUE_EXIT": QueueExit},
		{"CACHE_MATCH": CacheMatch, "CACHE_MISSING": CacheMissing, "CACHE_GET": CacheGet, "CACHE_CLEAR": CacheClear},
		{"ALIGN": arena.Align, "JOINED": int(Joined) << 16},
		{"MAX_FRAME": MaxFrame, "MAX_FILES": MaxFiles, "MAX_DESCRIPTION": MaxDescription, "MAX_REASON": MaxReason, "MAX_WEIGHTS_HEADER": MaxWeightsHeader},
		{"PLACE_SIZE": PlaceSize, "TABLE_SLOTS": tableSlots, "MIN_KNOWN_TABLE": minKnownTable, "MAX_KNOWN_TABLE": maxKnownTable},
		{"MAX_TENSORS": MaxTensors, "MAX_PASSES": MaxPasses, "MAX_RANK": tensor.MaxRank, "MAX_NAME": MaxName, "MAX_WORKER_NAME": MaxWorkerName},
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
		lines = append(lines, g.line(t, goldenLine{Frame: g.label}))
	}
	for _, constants := range []object{
		{"STOCK_NONE": StockNone, "STOCK_SEEKING": StockSeeking, "STOCK_PULLING": StockPulling, "STOCK_HELD": StockHeld},
		{"ROSTER": LetterRoster, "ADMIT": LetterAdmit, "FEED": LetterFeed, "UNPERSIST": LetterUnpersist, "START": LetterStart, "CLOSE": LetterClose, "REMOVE": LetterRemove},
		{"RESULT": LetterResult, "DONE": LetterDone, "FAIL": LetterFail, "REMOVED": LetterRemoved, "LEFT": LetterLeft},
		{"EDGE": LetterEdge, "ITEMS": LetterItems, "VERDICT": LetterVerdict, "STOP": LetterStop},
		{"TAKE": LetterTake, "GO": LetterGo, "GAVE": LetterGave, "DEFER": LetterDefer, "SETTLE": LetterSettle, "LAST": LetterLast},
		{"COUNTS": LetterCounts, "RESOURCE": LetterResource},
	} {
		for _, name := range slices.Sorted(maps.Keys(constants)) {
			lines = append(lines, object{"peer_constant": []any{name, constants[name]}})
		}
	}
	for _, g := range goldenPeerFrames() {
		lines = append(lines, g.line(t, goldenLine{PeerFrame: g.label}))
	}
	return lines
}

type goldenLine struct {
	Frame     string `json:"frame,omitempty"`
	PeerFrame string `json:"peer_frame,omitempty"`
	Kind      string `json:"kind"`
	Values    any    `json:"values"`
	Hex       string `json:"hex"`
}

func (g goldenFrame) line(t *testing.T, line goldenLine) goldenLine {
	encoded := Append(nil, g.frame)
	require.NoError(t, msgpack.Unmarshal(encoded, &line.Values))
	line.Kind, line.Values, line.Hex = Name(g.frame), spellBytes(line.Values), hex.EncodeToString(encoded)
	return line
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

// goldenRecord names a line by its start: its key, and its label or first constant.
var goldenRecord = records.File{
	Path: goldenPath,
	Name: regexp.MustCompile(`^\{"codes"|^\{"\w+":[\[{]?[^,:]*`).FindString,
	Extends: func(before, now string) bool {
		promise := func(line string) (object map[string]any) {
			decoder := json.NewDecoder(strings.NewReader(line))
			decoder.UseNumber()
			_ = decoder.Decode(&object)
			delete(object, "hex") // it says what the values do
			return object
		}
		return hasGrown(promise(before), promise(now))
	},
}

// hasGrown reports whether now is before, but for new keys and for more at the end of arrays.
func hasGrown(before, now any) bool {
	switch before := before.(type) {
	case []any:
		now, ok := now.([]any)
		return ok && len(now) >= len(before) && slices.EqualFunc(before, now[:len(before)], hasGrown)
	case map[string]any:
		now, ok := now.(map[string]any)
		for key, value := range before {
			ok = ok && hasGrown(value, now[key])
		}
		return ok
	}
	return before == now
}

func TestGoldenFileIsRecorded(t *testing.T) {
	var lines []string
	for _, object := range goldenLines(t) {
		line, err := json.Marshal(object)
		require.NoError(t, err)
		lines = append(lines, string(line))
	}
	goldenRecord.Check(t, lines)
}

func TestGoldenFramesMayGrowOnlyAtTheirEnd(t *testing.T) {
	const before = `{"values":[1,["a"],9223372036854775815],"hex":"01"}`
	for values, want := range map[string]bool{
		`[1,["a"],9223372036854775815,2]`: true,
		`[1,["a",0],9223372036854775815]`: true,
		`[1,["a"],9223372036854775816]`:   false,
		`[1,0,["a"],9223372036854775815]`: false,
		`[1,["a"]]`:                       false,
	} {
		require.Equal(t, want, goldenRecord.Extends(before, `{"values":`+values+`,"hex":"02"}`), values)
	}
}

func TestGoldenFramesDecodeAndCoverEveryKind(t *testing.T) {
	seen := make(map[string]bool)
	for _, g := range slices.Concat(goldenFrames(), goldenPeerFrames()) {
		// Printing makes nil and empty slices equal, as they are on the wire.
		require.Equal(t, fmt.Sprintf("%+v", g.frame), fmt.Sprintf("%+v", decode(t, Append(nil, g.frame))), g.label)
		seen[Name(g.frame)] = true
	}
	for _, f := range samples() {
		require.True(t, seen[Name(f)], "no golden frame is a %s", Name(f))
	}
}
