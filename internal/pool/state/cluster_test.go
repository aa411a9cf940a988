package state

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// history has every kind of event, each of which changes the state that it meets.
var history = []Event{
	CoordinatorAnnounced{"c", "head:7400"},
	TokenCreated{Grant{ID: "t", Hash: []byte{1}, Role: RoleWorker, Expires: epoch, Uses: 2, Reusable: true}},
	WorkerJoined{"a", "t", "curve", []byte{2}},
	WorkerConnected{"a", "session", "life", "a:7410", "v1", []string{"fast"}, "", 0},
	ProfileUpdated{"a", Profile{"machine", "chip", []string{"eth0"}, 1, 2, 3, 4, "device", 5, 6, "", 0, ""}},
	InstanceCreated{Instance{Name: "g", ID: 1<<63 + 1, Source: []byte("name: g\xff"), Workers: []string{"a"}}},
	InstanceActivated{"g"},
	RunnersUpdated{"a", []Runner{{Worker: "a", Graph: "g", Node: "node", Status: "failed", Reason: "why"}}},
	EdgeSet{Edge{
		From: "a", To: "b", Protocol: "tls", FromAddress: "a:7410", ToAddress: "b:7410",
		BytesPerSecond: 1, LatencySeconds: 2, JitterSeconds: 3,
	}},
	EdgeDeleted{"a", "b"},
	WorkerStateChanged{"a", "session", Lost},
	InstanceDeactivated{"g"},
	InstanceDeleted{"g"},
	WorkerRemoved{"a"},
	TokenRevoked{"t"},
	CoordinatorRetired{"c"},

	WorkerJoined{Name: "b"},
	PostsUpdated{"b", []string{"fast"}, []label.Post{{Profile: label.Profile{Labels: []string{"fast"}, Mandatory: []string{"own"}}, Graph: "g", Nodes: []string{"n"}}}},
	InstanceCreated{Instance{Name: "g", ID: 1, Workers: []string{"a"}, Deployed: true}},
	InstanceReplaced{Instance{
		Name: "g", ID: 2, Source: []byte("name: g"), Workers: []string{"a", "b"}, Named: []string{"a"}, Deployer: "c", Takers: []string{"c"},
		Stages: []Stage{{Nodes: []string{"n"}, Selector: &label.Selector{Sets: [][]string{{"own"}}, Exclude: []string{"slow"}}, Size: 1, Workers: []string{"b"}}},
	}},
	InstanceTookOver{"g", 2},

	WorkerConnected{Name: "b", Life: "b/1-"},
	RunnersUpdated{"b", []Runner{{Worker: "b", Name: "llm#1", Channel: "c", Status: "downloading", DoneBytes: 1, TotalBytes: 2}}},
	TasksCreated{[]wire.JobStatus{{ID: "b/1-1", State: wire.JobPending, Demand: wire.Demand{Graph: "g", Labels: [][]string{{"own"}}, Exclude: []string{"slow"}}, Attempt: 1, Submitted: epoch}}},
	TasksPreparing{[]Preparation{{Task: "b/1-1", Instance: 2}}},
	TasksUpdated{[]wire.JobStatus{{
		ID: "b/1-1", State: wire.JobFailed, Demand: wire.Demand{Channel: "c"}, Attempt: 2, Worker: "a", Runner: "llm#1", Progress: wire.JobProgress{Done: 1, Total: 2},
		Step: wire.JobProgress{Name: "s", Done: 3}, Code: wire.Rejected, Reason: "why", Result: "a/job/b/1-1", Submitted: epoch, Ended: epoch, LogLines: 4, DroppedLines: 5,
	}}},
	TasksPrepared{[]Preparation{{Task: "b/1-1", Instance: 2, Worker: "a"}}},
	TasksDeleted{[]string{"b/1-1"}},

	FormatRaised{2},
	SettingsChanged{Settings{1, map[string]string{"max-jobs": "4"}}},
	SettingsReported{"b", ReportedSettings{AppliedSettings{1, []string{"max-jobs"}, 2, "why"}, "b/1-"}},
	InstanceFellShort{"g", "why"},
	CommandAccepted{Receipt{ID: "r", Key: "k", Time: epoch}},
	CommandAnswered{"r", json.RawMessage(`{"index":1}`)},
}

func encoded(t *testing.T, value any) string {
	text, err := json.Marshal(value)
	require.NoError(t, err)
	return string(text)
}

func apply(t *testing.T, s *State, events ...Event) *State {
	t.Helper()
	for _, e := range events {
		record, err := NewRecord(s.Index+1, fmt.Sprint(s.Index), "test", epoch, e)
		require.NoError(t, err)
		s, err = s.Apply(&record)
		require.NoError(t, err)
	}
	return s
}

// declared lists the types that have an apply method.
func declared(t *testing.T) (names []string) {
	paths, _ := filepath.Glob("*.go")
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		require.NoError(t, err)
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && f.Name.Name == "apply" && f.Recv != nil {
				names = append(names, fmt.Sprint(f.Recv.List[0].Type))
			}
		}
	}
	return names
}

// The stored log is the format of version 1, which every later release must read.
func TestEveryKindIsRegisteredHandledAndRoundTrips(t *testing.T) {
	require.ElementsMatch(t, declared(t), slices.Collect(maps.Keys(kinds)))
	stored, err := os.ReadFile("testdata/log-v1.jsonl")
	require.NoError(t, err)
	lines := bytes.Split(bytes.TrimSpace(stored), []byte("\n"))
	require.Len(t, lines, len(history))
	s, seen := new(State), []string{}
	for i, e := range history {
		record, err := NewRecord(s.Index+1, fmt.Sprint(i), "test", epoch, e)
		require.NoError(t, err)
		require.JSONEq(t, string(lines[i]), encoded(t, record))
		require.NoError(t, json.Unmarshal(lines[i], &record))
		decoded, err := record.Event()
		require.NoError(t, err)
		require.Equal(t, e, decoded)

		before := encoded(t, s)
		next, err := s.Apply(&record)
		require.NoError(t, err)
		require.Equal(t, before, encoded(t, s), "%s has changed the old state", record.Kind)
		same := *next
		same.Index, same.Recent = s.Index, s.Recent
		require.NotEqual(t, before, encoded(t, same), "%s does nothing", record.Kind)
		s, seen = new(State), append(seen, record.Kind)
		require.NoError(t, json.Unmarshal([]byte(encoded(t, next)), s))
		require.Equal(t, next, s, "a snapshot after %s", record.Kind)
	}
	require.ElementsMatch(t, declared(t), slices.Compact(slices.Sorted(slices.Values(seen))))
}

func TestAStoredSnapshotOpensWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/snapshot-v1.json")
	require.NoError(t, err)
	s := new(State)
	require.NoError(t, json.Unmarshal(stored, s))
	require.Equal(t, apply(t, new(State), history[:9]...), s)
}

func TestApplyNeedsTheNextIndexAndIgnoresAResend(t *testing.T) {
	s := apply(t, new(State), history[:3]...)
	again, _ := NewRecord(5, "2", "test", epoch, history[2])
	_, err := s.Apply(&again)
	require.ErrorContains(t, err, "event 5 does not follow event 3")
	again.Index = 4
	next, err := s.Apply(&again)
	require.NoError(t, err)
	require.Equal(t, 1, next.Tokens["t"].Used)
	again.Kind = "Novelty"
	_, err = s.Apply(&again)
	require.ErrorContains(t, err, `"Novelty"`)
}

func TestATokenIsBoundToItsRole(t *testing.T) {
	hash, id := Hash([]byte("secret"))
	s := apply(t, new(State), TokenCreated{Grant{ID: id, Hash: hash, Role: "coordinator", Uses: 1}})
	_, err := s.Admit(&Hello{Name: "a", Secret: []byte("secret")}, []byte{1}, "session", "life", epoch)
	require.ErrorContains(t, err, "is not for workers")
}

func TestSagas(t *testing.T) {
	s, sagas := apply(t, new(State), history[:6]...), Sagas{Stable: 2 * time.Second, Silence: 10 * time.Second}
	at := func(second time.Duration, alive []string, want ...Event) {
		t.Helper()
		require.Equal(t, want, sagas.Next(s, alive, epoch.Add(second*time.Second)))
		s = apply(t, s, want...)
	}
	alive := []string{"life"}
	at(0, alive)
	s = apply(t, s, WorkerConnected{Name: "a", Session: "second", Via: "life"}, WorkerStateChanged{"a", "session", Lost})
	at(1, alive)
	at(2, alive) // the window began again with the new session
	at(3, alive, InstanceActivated{"g"})
	at(4, nil)
	at(13, nil)
	at(14, nil, WorkerStateChanged{"a", "second", Lost})
	at(15, nil, WorkerRemoved{"a"}, InstanceDeactivated{"g"})
	at(99, []string{"c/1"})
	at(100, nil)
	at(3699, nil)
	at(3700, nil, CoordinatorRetired{"c"})
}

func TestOnlyNewsIsWritten(t *testing.T) {
	s := apply(t, new(State), history[:4]...)
	s = apply(t, s, WorkerJoined{Name: "b"}, WorkerConnected{Name: "b", Session: "b"})
	speed := func(speed float64) *Report {
		return &Report{Beat: new(Beat), Edges: &[]Edge{{From: "a", To: "someone else", BytesPerSecond: speed}}}
	}
	s = apply(t, s, s.HandleReport("b", "b", speed(100))...)
	require.Contains(t, s.Edges, "a/b")
	require.Empty(t, s.HandleReport("b", "b", speed(150)))
	require.Empty(t, s.HandleReport("b", "an old session", speed(250)))
	require.Len(t, s.HandleReport("b", "b", speed(250)), 1)
	require.Equal(t, []Event{WorkerStateChanged{"b", "b", Draining}, EdgeDeleted{"a", "b"}}, s.HandleReport("b", "b", &Report{Beat: &Beat{Draining: true}, Edges: &[]Edge{}}))
}
