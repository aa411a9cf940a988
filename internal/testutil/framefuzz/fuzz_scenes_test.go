package framefuzz

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// A scene is honest work between two clients, which may have one worker or two.
var scenes = []func(asker, server *extra){passesScene, keysScene, jobsScene, weightsScene, graphScene, cacheScene}

// recordScenes returns what worker a hears in each scene, as the asker's worker and as the server's.
func recordScenes(t *testing.T, r reach) (scripts [][]cue) {
	for _, scene := range scenes {
		for side := range min(int(r)+1, 2) {
			synctest.Test(t, func(t *testing.T) {
				stages := []*stage{newStage(t, "a", "b", r)}
				if r != alone {
					stages = append(stages, newStage(t, "b", "a", r))
				}
				cast := []*extra{{stage: stages[side], actor: asker}, {stage: stages[len(stages)-1-side], actor: server}}
				cast[0].cast, cast[1].cast = cast, cast
				scene(cast[0], cast[1])
				scripts = append(scripts, stages[0].played)
				for _, s := range stages {
					s.requireUnharmed()
				}
			})
		}
	}
	return scripts
}

// extra is a client that does what the protocol expects of it.
type extra struct {
	*stage
	actor  actor
	cast   []*extra
	lastID uint64
	after  map[uint64]wire.Frame // to send once the send of that id is accepted
	duties wire.Duties
	lease  wire.Lend
	seen   []wire.Frame
}

func (e *extra) id() uint64 {
	e.lastID++
	return e.lastID
}

func (e *extra) post(frames ...wire.Frame) {
	for _, f := range frames {
		require.NoError(e.t, e.play(cue{e.actor, wire.Append(nil, f)}))
	}
}

func (e *extra) send(p wire.Pass) *wire.Send {
	return &wire.Send{ID: e.id(), WantDone: true, Passes: []wire.Pass{p}}
}

// enclose sends a frame with tensors of two bytes.
func (e *extra) enclose(f wire.Frame, tensors int) *wire.Send {
	return e.send(wire.Pass{Table: coretest.Table(slices.Repeat([]int64{2}, tensors)...), Enclosed: wire.Append(nil, f)})
}

// do posts frames, and goes on until nobody has anything left to say.
func (e *extra) do(frames ...wire.Frame) {
	e.post(frames...)
	for quiet := 0; quiet < 2; quiet++ {
		for i, x := range e.cast {
			for len(x.received[thePeer]) > 0 {
				require.NoError(e.t, e.cast[1-i].play(cue{thePeer, wire.Append(nil, x.take(thePeer))}))
				quiet = -1
			}
			for len(x.received[x.actor]) > 0 {
				x.answer(x.take(x.actor))
				quiet = -1
			}
		}
		if quiet == 0 { // a pull may be under way
			for _, s := range slices.Compact([]*stage{e.cast[0].stage, e.cast[1].stage}) {
				require.NoError(e.t, s.play(cue{theClock, []byte{1}}))
			}
		}
	}
}

func (s *stage) take(a actor) (f wire.Frame) {
	f, s.received[a] = s.received[a][0], s.received[a][1:]
	return f
}

func (e *extra) answer(f wire.Frame) {
	e.seen = append(e.seen, f)
	var parcels []wire.Parcel
	switch f := f.(type) {
	case *wire.Reserved:
		if f.Delivery == 0 {
			e.post(&wire.Commit{ID: f.ID})
		}
	case *wire.Lend:
		e.lease = *f
	case *wire.Progress:
		require.Contains(e.t, []wire.Code{"", wire.Cancelled}, f.Error.Code, f.Error.Message)
		if next := e.after[f.ID]; next != nil {
			delete(e.after, f.ID)
			e.post(next)
		}
	case *wire.Deliver:
		for _, d := range f.Passes {
			e.post(&wire.Release{Delivery: d.ID, Positions: []uint32{0}}, &wire.End{Delivery: d.ID, Verdict: wire.Finish, Release: true})
		}
	case *wire.Assign:
		result := e.enclose(&wire.JobResult{Attempt: f.Attempt}, 1)
		e.after, parcels = map[uint64]wire.Frame{result.ID: &wire.JobReport{Attempt: f.Attempt, Phase: wire.Completed}}, f.Parcels
		e.post(&wire.JobReport{Attempt: f.Attempt, Step: wire.JobProgress{Name: "x", Total: 2}, Logs: []wire.LogLine{{Text: "x"}}}, result)
	case *wire.Work:
		done, tensors := &wire.Complete{ID: f.ID, Number: f.Number}, 0
		for _, task := range f.Tasks {
			done.Results = append(done.Results, wire.TaskResult{Counts: slices.Repeat([]uint32{2}, len(e.duties[f.Node].Outputs)), Staged: task.Stage})
			tensors += bits.OnesCount64(task.Stage)
		}
		parcels = f.Parcels
		e.post(e.enclose(done, tensors))
	case *wire.Stage:
		e.post(e.enclose(f, len(f.Residents)))
	case *wire.Output:
		parcels = f.Parcels
	case *wire.JobNews:
		parcels = f.Parcels
	}
	for _, p := range parcels {
		if p.Delivery.ID != 0 {
			e.post(&wire.Release{Delivery: p.Delivery.ID})
		}
	}
}

// saw returns the frames of a kind that an extra has been sent.
func saw[F wire.Frame](e *extra) (frames []F) {
	for _, f := range e.seen {
		if f, ok := f.(F); ok {
			frames = append(frames, f)
		}
	}
	return frames
}

const pulled = 16<<10 + 1 // bytes, which another host must pull

func passesScene(asker, server *extra) {
	to := []string{server.Name + "/x", server.Name + "/y"}
	asker.do(asker.send(wire.Pass{To: to, Table: coretest.Table(3, -3)}), asker.send(wire.Pass{To: to, Table: coretest.Table(pulled), TTL: 1e6}))
	l, id := asker.lease, asker.id()
	asker.do(&wire.Send{ID: id, Lease: l.ID, Offset: l.Offset, End: l.Offset + 64, Passes: []wire.Pass{{To: to, Table: coretest.Table(1)}}}, &wire.Return{Lease: l.ID})
	asker.do(&wire.Reserve{ID: 20, Table: coretest.Table(8)}, &wire.Reserve{ID: 21, Table: coretest.Table(8)})
	asker.do(&wire.Send{ID: 20, Keep: true, Passes: []wire.Pass{{To: to, Table: coretest.Table(8)}}}, &wire.Abort{ID: 21}, &wire.Cancel{ID: 20})
	server.do(&wire.Recv{ID: 1, Channel: "x", Max: 8}, &wire.Recv{ID: 2, Channel: "x"})
	asker.do(&wire.Purge{ID: asker.id(), Address: to[1]}, &wire.Reload{ID: asker.id(), Worker: server.Name}, &wire.Note{Text: "x"})
	server.do(&wire.Adopt{ID: 3, Generation: server.Generation, Source: 1, Shipment: 1, Delivery: 1}, &wire.Leave{})
	require.GreaterOrEqual(asker.t, len(saw[*wire.Deliver](server)[0].Passes), 3)
}

func keysScene(asker, server *extra) {
	key := server.Name + "/x"
	asker.do(&wire.Fetch{ID: asker.id(), Address: key, Wait: true})
	server.do(server.send(wire.Pass{Key: "x", Table: coretest.Table(pulled, 1)}))
	asker.do(&wire.Exists{ID: asker.id(), Address: key})
	asker.do(&wire.Fetch{ID: asker.id(), Address: key, Names: []string{"b"}}, &wire.Drop{ID: asker.id(), Address: key})
	asker.do(&wire.Fetch{ID: 9, Address: key, Wait: true}, &wire.Cancel{ID: 9, Undo: true})
	require.Len(asker.t, saw[*wire.Deliver](asker), 2)
}

func jobsScene(asker, server *extra) {
	server.do(&wire.Enlist{ID: 20, Channel: "x", Labels: []string{"g"}}, &wire.Recv{ID: 21, Channel: "y"})
	asker.do(asker.enclose(&wire.Job{ID: 20, Demand: wire.Demand{Channel: "x", Labels: [][]string{{"g", server.Name}}}}, 1))
	asker.do(asker.enclose(&wire.Job{ID: 21, Demand: wire.Demand{Channel: "y"}}, 1))
	asker.do(asker.enclose(&wire.Job{ID: 22, Demand: wire.Demand{Channel: "x"}, Keep: 1e6}, 1))
	server.do(&wire.JobQuery{ID: 22, Job: asker.Name + "/*"}, &wire.Cancel{ID: 20})
	var answer wire.JobAnswer
	require.NoError(asker.t, json.Unmarshal(saw[*wire.Reply](server)[1].Body, &answer))
	require.Len(asker.t, answer.Jobs, 3)
	for _, j := range answer.Jobs {
		require.Equal(asker.t, wire.JobCompleted, j.State)
	}
}

// The weights of the scene are zeros, as a new arena is.
var (
	sceneHeader  = fmt.Sprintf(`{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%[1]d]}}`, pulled)
	sceneHash, _ = wire.HashWeights(context.Background(), sceneHeader, [][]byte{make([]byte, pulled)})
)

func weightsScene(asker, server *extra) {
	metadata, err := wire.EncodeMetadata(map[string]string{wire.WeightsHeader: sceneHeader})
	require.NoError(asker.t, err)
	server.do(server.send(wire.Pass{Key: wire.WeightsPrefix + sceneHash, Table: coretest.Table(pulled), Metadata: metadata}))
	asker.do(&wire.Weights{ID: 1, Hash: sceneHash}, &wire.Weights{ID: 2, Hash: strings.Repeat("0", 64)})
	asker.do(&wire.Weights{ID: 3, Hash: sceneHash})
	require.Len(asker.t, saw[*wire.Deliver](asker), 2)
}

// sceneGraph has a loop across the workers, a stream, and a group with a sharded output if there are two.
const sceneGraph = `{name: g, inputs: [a], sharded: {d: 0}, streams: {sum.c: {fixed: 2}}, partitions: {p: [w, x], q: [y]},
walks: {w: {node: seed, inputs: a, outputs: {b: persist}},
x: {loop: up, max: 2, final: {b: client}, body: [{node: step, speculate: true, inputs: b, outputs: {c: [back, sum]}}, {node: back, inputs: c, outputs: {b: step}}]},
y: {node: sum, inputs: c, outputs: {d: client}}},
placement: [{nodes: [seed, step], workers: %s}, {nodes: back, workers: %s}, {nodes: sum, workers: [%s], group: %d}]}`

func graphScene(asker, server *extra) {
	group := slices.Compact([]string{server.Name, asker.Name})
	source := fmt.Appendf(nil, sceneGraph, server.Name, asker.Name, strings.Join(group, ","), len(group))
	asker.do(&wire.Deploy{Source: source})
	for i, nodes := range [][]string{[]string{"back", "sum"}[:len(group)], {"seed", "step", "sum"}} {
		e, attach := asker.cast[i], &wire.Attach{ID: 60, Graph: "g"}
		for _, node := range nodes {
			attach.Nodes = append(attach.Nodes, wire.Offer{Node: node, MaxBatch: 2})
		}
		e.do(attach)
		require.NoError(e.t, json.Unmarshal(saw[*wire.Reply](e)[0].Body, &e.duties))
	}
	asker.do(asker.enclose(&wire.Submit{ID: 61, Graph: "g", Timings: true}, 1))
	require.Len(asker.t, saw[*wire.Output](asker), 3)
	asker.do(asker.enclose(&wire.Submit{ID: 62, Graph: "g", Steer: []string{"p"}}, 1))
	asker.do(&wire.Steer{ID: 62, Partition: "p", Walk: "w"})
	asker.do(&wire.Deploy{Source: append(source, ' '), Replace: true})
	asker.do(&wire.Steer{ID: 62, Partition: "p", Drop: []string{"b"}})
	server.do(&wire.Undeploy{ID: 63, Graph: "g"})
}

// put stores an entry of each size, with the keys "0", "1" and so on. Those of size zero only count as used.
func (e *extra) put(sizes ...int64) *wire.Send {
	put, table, entries := &wire.CachePut{Cache: "x"}, wire.Table{}, 0
	for i, size := range sizes {
		put.Keys = append(put.Keys, fmt.Append(nil, i))
		put.Sent = append(put.Sent, byte(min(size, 1)))
		if size > 0 {
			table.AddName(fmt.Sprint(entries, "/k"))
			table.AddSpec(tensor.U8, []int64{size}, 0)
			table.AddName(fmt.Sprint(entries, "/v"))
			table.AddSpec(tensor.U8, []int64{1}, 0)
			entries++
		}
	}
	send := e.send(wire.Pass{Table: table, Enclosed: wire.Append(nil, put)})
	send.NoWait = true
	return send
}

func (e *extra) askCache(verb wire.CacheVerb, keys string) *wire.CacheCall {
	return &wire.CacheCall{ID: e.id(), Cache: "x", Verb: verb, Keys: bytes.Fields([]byte(keys))}
}

func cacheScene(asker, server *extra) {
	server.do(server.put(3, pulled, 5))
	asker.do(asker.askCache(wire.CacheMatch, "0 1 2 3"))
	asker.do(asker.askCache(wire.CacheMissing, "3 0"))
	asker.do(asker.askCache(wire.CacheGet, "0")) // which comes inline from another host
	asker.do(asker.put(0, 0, 0, 7))
	asker.do(asker.askCache(wire.CacheGet, "0 1 2 3 4"))
	abandoned := server.askCache(wire.CacheGet, "3")
	server.do(abandoned, &wire.Cancel{ID: abandoned.ID, Undo: true})
	server.do(server.put(0, 0, 0, 0, pulled, pulled)) // which is above the budget
	asker.do(asker.askCache(wire.CacheClear, ""))
	require.Equal(asker.t, 3, saw[*wire.Reply](asker)[0].Count)
	require.Len(asker.t, saw[*wire.Deliver](asker)[1].Passes, 4)
	require.Positive(asker.t, server.Status().Cache.Caches[0].Evictions)
}
