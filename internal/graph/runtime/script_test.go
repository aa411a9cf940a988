package runtime

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// script is a world whose nodes give each output the sum of their inputs plus one.
type script struct {
	*world
	calls []string
	twist func(duty wire.Duty, c call, a *answer)
}

func newScript(t *testing.T, file string) *script {
	s := &script{twist: func(wire.Duty, call, *answer) {}}
	s.world = newWorld(t, rand.New(rand.NewPCG(1, 1)), "name: g\ninputs: [x]\n"+file, func(duty wire.Duty, c call) (a answer) {
		sum := int64(1)
		for _, in := range c.inputs {
			for _, rows := range in.tensors {
				sum += rows[0]
			}
		}
		a.outputs = slices.Repeat([][][]int64{{{sum}}}, len(duty.Outputs))
		s.calls = append(s.calls, fmt.Sprint(duty.Node, c.loops))
		s.twist(duty, c, &a)
		return a
	})
	s.attachAll(8)
	return s
}

func (s *script) submit(conductor string, f wire.Submit) *order {
	o, err := s.host(conductor).submit(f, map[string]value{"x": {tensors: [][]int64{{100}}}})
	require.NoError(s.t, err)
	return o
}

// finish runs a request that must succeed.
func (s *script) finish(conductor string) results {
	o := s.submit(conductor, wire.Submit{})
	s.run()
	require.Equal(s.t, []any{true, wire.Error{}}, []any{o.ended, o.failure})
	s.requireEmpty()
	return o.results
}

// fails runs a request that must fail, and returns why.
func (s *script) fails(conductor string) string {
	o := s.submit(conductor, wire.Submit{})
	s.run()
	s.requireEmpty()
	return o.failure.Message
}

func (s *script) waits(worker string) string {
	var all []string
	for _, r := range s.host(worker).rt.Status().Requests {
		all = append(all, r.Waiting...)
	}
	return strings.Join(all, "\n")
}

func (s *script) posted(kind wire.LetterKind) (letters []string) {
	for _, l := range s.letters {
		if route, rest, _ := strings.Cut(l, fmt.Sprint(" ", kind, " ")); rest != "" && !strings.Contains(route, " ") {
			letters = append(letters, route+" "+rest)
		}
	}
	slices.Sort(letters)
	return letters
}

const pipeline = `
walks:
  w:
    - {node: first, inputs: [x], outputs: {y: [second, third, client], unread: nowhere}}
    - parallel:
        - {node: second, inputs: [y], outputs: {z: client}}
        - {node: third, inputs: [y], outputs: {}}
placement:
  - {nodes: [first], workers: [a]}
  - {nodes: [second], workers: [b, c]}
  - {nodes: [third], workers: [d]}
`

func TestASignalOnSeveralEdgesIsStagedOnceAndOneForNowhereNever(t *testing.T) {
	s := newScript(t, pipeline)
	require.Equal(t, results{"y": {"[] [[101]]"}, "z": {"[] [[102]]"}}, s.finish("d"))
	require.Len(t, s.host("a").memory, 1)
	require.Equal(t, []string{"a>d [] false", "b>d [] false"}, s.posted(wire.LetterDone), "a fragment reports though it feeds no local node")
}

func TestABatchIsStagedAsOnePass(t *testing.T) {
	s := newScript(t, pipeline)
	for range 5 {
		s.submit("a", wire.Submit{})
	}
	before := s.host("a").staged
	s.run()
	require.Equal(t, 1, s.host("a").staged-before)
}

func TestRequestsSpreadOverReplicasAndAvoidOneThatIsLost(t *testing.T) {
	s := newScript(t, pipeline)
	s.submit("a", wire.Submit{})
	s.submit("a", wire.Submit{})
	s.run()
	require.Equal(t, []int{1, 1}, []int{s.host("b").staged, s.host("c").staged})

	first, second := s.submit("a", wire.Submit{}), s.submit("a", wire.Submit{})
	s.run("second@b")
	s.host("b").runners[0].kill()
	s.run()
	require.Equal(t, `the runner of node "second" on worker "b", second@b, went away`, first.failure.Message)
	require.Equal(t, []any{true, wire.Error{}}, []any{second.ended, second.failure})
	s.finish("a")
	require.Equal(t, []string{`node "second" has no runner on worker "b"`}, s.host("a").rt.Status().Missing)
}

func TestARequestOutlivesARunnerThatItHasPassed(t *testing.T) {
	s := newScript(t, pipeline)
	o := s.submit("d", wire.Submit{})
	s.run("third@d")
	s.host("a").runners[0].kill()
	s.run()
	require.Equal(t, []any{true, wire.Error{}}, []any{o.ended, o.failure})
}

const decoder = `
walks:
  prefill: [{node: prefill, inputs: [x], outputs: {token: persist, state: persist, memory: persist}}]
  decode:
    - loop: tokens
      max: 4
      body:
        - {node: decode, speculate: %t, inputs: [token, state, memory], outputs: {token: [decode, client], state: decode}}
      final: {state: finish}
    - {node: finish, inputs: [state, memory], outputs: {end: client}}
placement:
  - {nodes: [prefill, decode], workers: [a]}
  - {nodes: [finish], workers: [b]}
`

func TestOnlyWhatLeavesARunnerIsStaged(t *testing.T) {
	s := newScript(t, fmt.Sprintf(decoder, false))
	s.twist = func(duty wire.Duty, c call, a *answer) {
		if duty.Node == "decode" && c.loops[0] == 1 {
			a.stops = []string{"tokens"}
		}
	}
	require.Equal(t, results{"token": {"[0] [[304]]", "[1] [[710]]"}, "end": {"[] [[812]]"}}, s.finish("b"))
	require.Len(t, s.host("a").memory, 4, "the memory for b, two tokens, and the last state")
	require.Equal(t, 3, s.host("a").staged, "the state goes with the last token")
}

func TestSpeculationWastesAStepOnlyAtADynamicStop(t *testing.T) {
	for _, c := range []struct {
		allowed     bool
		stop        uint32
		steps, sent int
	}{{true, 9, 4, 4}, {true, 1, 3, 2}, {false, 1, 2, 2}} {
		s := newScript(t, fmt.Sprintf(decoder, c.allowed))
		s.twist = func(duty wire.Duty, call call, a *answer) {
			if duty.Node == "decode" && call.loops[0] == c.stop {
				a.stops = []string{"tokens"}
			}
		}
		require.Len(t, s.finish("a")["token"], c.sent)
		require.LessOrEqual(t, len(s.calls), c.steps+2)
		require.Equal(t, c.allowed, s.host("a").rt.Status().Speculated > 0)
	}
}

func TestSpeculationEntersALoopAndSkipsANodeThatOptsOut(t *testing.T) {
	for allowed, want := range map[bool]uint64{true: 1, false: 0} {
		s := newScript(t, fmt.Sprintf(`
walks:
  w:
    - {node: before, speculate: true, inputs: [x], outputs: {y: inner}}
    - {loop: once, max: 1, body: [{node: inner, speculate: %t, inputs: [y], outputs: {y: [inner, client]}}]}
placement: [{nodes: [before, inner], workers: [a]}]`, allowed))
		require.Equal(t, results{"y": {"[0] [[102]]"}}, s.finish("a"))
		require.Equal(t, want, s.host("a").rt.Status().Speculated)
	}
}

func TestADiscardedStepLeavesItsChunkForTheNextReader(t *testing.T) {
	s := newScript(t, `
walks:
  make: [{node: maker, inputs: [x], outputs: {items: user}}]
  use:
    - loop: turns
      max: 2
      body: [{loop: tokens, max: 4, body: [{node: user, speculate: true, inputs: [items, x], outputs: {x: [user, client]}}]}]
partitions: {p: make, q: use}
streams: {user.items: {fixed: 1}}
placement: [{nodes: [maker, user], workers: [a]}]`)
	s.twist = func(duty wire.Duty, _ call, a *answer) {
		if duty.Node == "maker" {
			a.outputs = [][][]int64{{{10}, {20}}}
		} else {
			a.stops = []string{"tokens"}
		}
	}
	require.Equal(t, results{"x": {"[0 0] [[111]]", "[1 0] [[121]]"}}, s.finish("a"))
	require.Contains(t, s.calls, "user[0 1]", "a step ran ahead of the stop, on the second item")
}

func TestSpeculationYieldsToOtherWork(t *testing.T) {
	s := newScript(t, fmt.Sprintf(decoder, true))
	s.submit("a", wire.Submit{})
	for len(s.calls) < 2 {
		s.tick("")
	}
	s.submit("a", wire.Submit{})
	s.run()
	require.Less(t, slices.Index(s.calls[1:], "prefill[]")+1, slices.Index(s.calls, "decode[3]"), s.calls)
}

const splitLoop = `
walks:
  w:
    - {node: stopper, inputs: [x], outputs: {y: one}}
    - loop: outer
      max: 2
      body:
        - loop: inner
          max: 3
          body:
            - {node: one, inputs: [y], outputs: {z: [two, three]}}
            - parallel: [{node: two, inputs: [z], outputs: {out: client}}, {node: three, inputs: [z], outputs: {}}]
placement: [{nodes: [one], workers: [a]}, {nodes: [two], workers: [b]}, {nodes: [three], workers: [c]}, {nodes: [stopper], workers: [d]}]
`

func TestAStopIsSentOnceToEachOtherWorkerAndEndsOnlyItsOwnIteration(t *testing.T) {
	s := newScript(t, splitLoop)
	s.twist = func(duty wire.Duty, c call, a *answer) {
		if duty.Node == "three" && slices.Equal(c.loops, []uint32{0, 1}) {
			a.stops = []string{"inner"}
		}
	}
	require.Equal(t, []string{"[0 0] [[103]]", "[0 1] [[103]]", "[1 0] [[103]]", "[1 1] [[103]]", "[1 2] [[103]]"}, s.finish("a")["out"])
	stops := slices.DeleteFunc(s.posted(wire.LetterVerdict), func(l string) bool { return strings.HasSuffix(l, "false") })
	require.Equal(t, []string{"c>a [0 1] true", "c>b [0 1] true"}, stops)
}

func TestANodeOutsideALoopCanStopIt(t *testing.T) {
	s := newScript(t, splitLoop)
	s.twist = func(duty wire.Duty, _ call, a *answer) {
		if duty.Node == "stopper" {
			a.stops = []string{"outer"}
		}
	}
	require.Len(t, s.finish("a")["out"], 3)
	require.Len(t, s.posted(wire.LetterStop), 3)
}

func TestAStallNamesWhatItAwaits(t *testing.T) {
	s := newScript(t, `
walks:
  make: [{loop: l, max: 3, body: [{node: maker, inputs: [x], outputs: {item: user.items}}]}]
  use:
    - {node: setup, inputs: [x], outputs: {voice: user}}
    - {node: user, inputs: [items, voice], outputs: {out: client}}
partitions: {p: make, q: use}
streams: {user.items: {fixed: 2}}
admission: {active: 1, queued: 1}
placement: [{nodes: [maker], workers: [a]}, {nodes: [setup], workers: [b]}, {nodes: [user], workers: [c]}]`)
	o := s.submit("a", wire.Submit{})
	s.run("setup@b")
	require.Equal(t, `node "user" of walk "use" lacks input "voice", from node "setup"`, s.waits("c"), "its chunk is there, and waits at the gate")
	require.NotContains(t, s.calls, "user[]")

	s.submit("a", wire.Submit{})
	_, err := s.host("a").submit(wire.Submit{}, map[string]value{"x": {tensors: [][]int64{{1}}}})
	require.ErrorIs(t, err, wire.Full)
	require.Contains(t, s.waits("a"), "walk \"use\" is running on worker \"c\"\nit is not admitted: 1 requests are active")
	s.run("maker@a")
	require.Equal(t, results{"out": {"[] [[304]]", "[] [[203]]"}}, o.results)
	require.Contains(t, s.waits("c"), `lacks input "items": its stream has 0 of the 2 items of a chunk`)
	s.run()
	s.requireEmpty()
}

func TestNothingFailsInSilence(t *testing.T) {
	const file = `
walks: {w: [{node: from, inputs: [x], outputs: {y: to}}, {node: to, inputs: [y], outputs: {z: client}}]}
sharded: {y: 0}
placement: [{nodes: [from], workers: [a, b], group: 2}, {nodes: [to], workers: [a, b, c, d], group: 4}]`
	for want, twist := range map[string]func(c call, a *answer){
		`node "from" gave no output "y", which node "to" needs`: func(_ call, a *answer) { a.outputs[0] = nil },
		`2 ranks of 1 rows each do not divide among 4 ranks`:    func(call, *answer) {},
		`on worker "b" failed the request: it went wrong`:       func(c call, a *answer) { a.outputs[0], a.outcome = [][]int64{}, wire.TaskOutcome(c.rank) },
		`did not all answer "not yet"`:                          func(c call, a *answer) { a.outputs[0], a.outcome = [][]int64{}, wire.TaskOutcome(2*c.rank) },
	} {
		s := newScript(t, file)
		s.twist = func(_ wire.Duty, c call, a *answer) { twist(c, a) }
		require.Contains(t, s.fails("a"), want)
	}
	s := newScript(t, strings.Replace(file, "workers: [a, b, c, d], group: 4", "workers: [c]", 1))
	s.twist = func(_ wire.Duty, c call, a *answer) { a.outputs[0] = [][]int64{slices.Repeat([]int64{7}, 1+c.rank)} }
	require.Contains(t, s.fails("a"), `the ranks that make input "y" of node "to" gave shards of different shapes`)
}

func TestAClientSteers(t *testing.T) {
	s := newScript(t, fmt.Sprintf(decoder, false))
	a, o := s.host("a"), s.submit("a", wire.Submit{Steer: []string{"main"}, Timings: true})
	steer := func(walk string, inputs map[string]int64, drop ...string) {
		s.run()
		var names []string
		var tensors [][]int64
		for name, n := range inputs {
			names, tensors = append(names, name), append(tensors, []int64{n})
		}
		a.put(tensors, func(ids []bookkeeping.ID) {
			a.rt.Steer(o.ticket, &wire.Steer{Partition: "main", Walk: walk, Drop: drop}, names, ids)
		})
		s.run()
	}
	steer("prefill", nil)
	require.Contains(t, s.waits("a"), "waits for the client to choose a walk")
	steer("decode", nil)
	steer("decode", map[string]int64{"token": 1}, "token", "state", "memory", "x")
	require.Zero(t, a.rt.store.Len())
	steer("", nil)
	require.Equal(t, []string{"main after ", "main after prefill", "main after decode", "main after decode"}, o.turns)
	require.Equal(t, []string{"[0] [[304]]", "[0] [[204]]"}, []string{o.results["token"][0], o.results["token"][4]})
	require.Equal(t, wire.NodeTime{Node: "decode", Steps: 8, Compute: 8}, o.times[1])
	s.requireEmpty()

	o = s.submit("a", wire.Submit{Steer: []string{"main"}})
	steer("decode", nil)
	require.Contains(t, o.failure.Message, `walk "decode" needs "token"`)
}

func TestNoLetterOrAnswerCanPanicOrLeak(t *testing.T) {
	for seed := range 40 {
		tr := newTrial(t, seed, true)
		tr.submit()
		tr.submit()
		n := func(most int) uint32 { return uint32(tr.rng.IntN(most)) }
		h, from := tr.hosts[0], tr.hosts[1].id
		for range 400 {
			l := wire.Letter{
				Kind: wire.LetterKind(n(26)), Request: wire.Handle{Conductor: n(3), Generation: uint64(1000 + n(2)), Number: uint64(n(3))},
				Walk: n(4), Pass: n(3), Index: n(6), Loops: wire.Indices{Depth: uint8(n(3))}, Count: uint64(n(3)), Flag: n(2) == 0,
				Shard: wire.Shard{Part: n(2), Parts: n(2) * n(4)}, Numbers: make([]uint64, n(2)*n(6)), Body: make([]byte, 5*n(2)),
			}
			h.put(slices.Repeat([][]int64{{1}}, int(n(2))), func(ids []bookkeeping.ID) {
				_ = h.rt.Receive(from, &l, ids)
				for _, p := range h.runners {
					h.rt.Complete(p.runner, &wire.Complete{Number: uint64(n(20)), Results: make([]wire.TaskResult, n(3))}, nil)
					h.rt.Staged(p.runner, &wire.Stage{Residents: []wire.Resident{{Run: uint64(n(5))}}}, ids)
				}
			})
			h.rt.Advance()
		}
		h.rt.Close(wire.Errorf(wire.Closed, "closed"))
		for _, holds := range h.lentTo {
			for _, hold := range holds {
				h.Free(h.rt.store.Release(hold, nil))
			}
		}
		require.Equal(t, []int{0, 0}, []int{h.rt.store.Len(), h.rt.tensors.Len()}, h.rt.store.Usage())
	}
}

func TestALoopsStateKeepsItsIDAndEachIterationStagesItsOwnBytes(t *testing.T) {
	s := newScript(t, `
walks:
  w:
    - loop: l
      max: 4
      body: [{node: step, inputs: [x], outputs: {x: [step, client]}}]
placement: [{nodes: [step], workers: [a]}]
`)
	var holds []bookkeeping.Hold
	var ids []bookkeeping.ID
	s.twist = func(wire.Duty, call, *answer) {
		rt := s.host("a").rt
		for _, r := range rt.requests {
			hold := *r.walks[0].nodes[0].task.consumes[0]
			holds, ids = append(holds, hold), append(ids, rt.store.IDs(hold)...)
		}
	}
	require.Equal(t, results{"x": {"[0] [[101]]", "[1] [[102]]", "[2] [[103]]", "[3] [[104]]"}}, s.finish("a"))
	require.Equal(t, slices.Repeat(holds[1:2], 3), holds[1:])
	require.Equal(t, slices.Repeat(ids[1:2], 3), ids[1:])
}

func TestAResourceReachesALaterWalkThatTakesNothingFromItsNode(t *testing.T) {
	s := newScript(t, `
walks:
  one: [{node: first, inputs: [x], outputs: {y: client}}]
  two: [{node: second, inputs: [], outputs: {z: client}}]
workers: {c}
placement: [{nodes: [first], workers: [a]}, {nodes: [second], workers: [b]}]
`)
	var seen []byte
	s.twist = func(duty wire.Duty, c call, a *answer) {
		seen, a.attached = c.resources["kv"], []wire.Resource{{Name: "kv", Value: []byte(duty.Node)}}
	}
	s.finish("c")
	require.Equal(t, "first", string(seen))
}

func TestWhatStagesCarryIsNoNewToken(t *testing.T) {
	s := newScript(t, `
walks: {w: [{node: model, layers: 2, stages: 2, carry: [x], inputs: [x], outputs: {x: client}}]}
placement: [{nodes: [model], workers: [a, b]}]
`)
	o := s.submit("a", wire.Submit{})
	s.run()
	require.Equal(t, []wire.TokenCount{{Output: "model.x", Tokens: 1}}, o.usage.Tokens)
}
