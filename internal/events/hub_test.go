package events

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// inBubble runs a test on a fake clock, which moves only when it sleeps.
func inBubble(t *testing.T, test func(t *testing.T, h *Hub)) {
	synctest.Test(t, func(t *testing.T) {
		h := New(7)
		defer h.Close(nil)
		test(t, h)
	})
}

func replay(t require.TestingT, h *Hub, cursor string) (events []wire.Event) {
	require.NoError(t, h.Stream(context.Background(), "test", &wire.Subscribe{Cursor: cursor}, func(_ context.Context, batch []wire.Event) error {
		events = append(events, batch...)
		return nil
	}))
	return events
}

// story words the events that are not about the event system.
func story(events []wire.Event) (lines []string) {
	for _, e := range events {
		if line := strings.TrimSpace(e.Kind + " " + e.Summary); e.Progress != nil {
			lines = append(lines, fmt.Sprint(line, " ", e.Progress.Done))
		} else if !strings.HasPrefix(e.Kind, "events.") {
			lines = append(lines, line)
		}
	}
	return lines
}

func submit(t *testing.T, e *Emitter, want wire.SubmitResult, f wire.Frame) {
	t.Helper()
	_, result, err := e.Handle(f)
	require.NoError(t, err)
	require.Equal(t, want, result.Result)
}

func passes(h *Hub, count int) {
	for range count {
		op := new(Operation)
		h.Receive(op, Pass{}, time.Now())
		h.Submit(op, wire.KindRequestCompleted, time.Now(), nil)
	}
}

func TestEveryKindHasAClassAndIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/reference/events.md")
	require.NoError(t, err)
	named := make(map[string]bool)
	for kind := range wire.NumEventKinds {
		info := kind.Info()
		require.False(t, named[info.Name], "the name %q is taken twice", info.Name)
		named[info.Name] = true
		found, err := (&wire.Emit{Kind: info.Name}).Check()
		if info.Application {
			require.Equal(t, kind, found, info.Name)
		} else {
			require.ErrorContains(t, err, "only the worker emits "+info.Name)
		}
		require.Equal(t, classNames[classOf[kind]], info.Class, info.Name)
		require.NotEmpty(t, info.Severity, info.Name)
		require.Equal(t, info.Class == wire.ClassTerminal, info.Outcome != "", info.Name)

		_, row, _ := strings.Cut(string(page), "\n| `"+info.Family()+"` |")
		cell := strings.Split(row, "|")[classOf[kind]]
		require.Contains(t, cell, "`"+strings.TrimPrefix(info.Name, info.Family()+".")+"`", "the %s column of docs/reference/events.md", info.Class)
	}
}

func TestEachClassFollowsItsRule(t *testing.T) {
	inBubble(t, func(t *testing.T, h *Hub) {
		e := h.Emitter("app")
		emit := func(want wire.SubmitResult, kind, summary string, done uint64) {
			t.Helper()
			submit(t, e, want, &wire.Emit{Operation: 1, Kind: kind, Summary: summary, Done: done})
		}
		submit(t, e, wire.SubmitAccepted, &wire.Begin{Operation: 1})
		emit(wire.SubmitAccepted, "kv.trim", "old", 0)
		emit(wire.SubmitAccepted, "kv.reset", "", 0)
		emit(wire.SubmitCoalesced, "kv.trim", "new", 0)
		time.Sleep(flushEvery + 1)
		emit(wire.SubmitAccepted, "kv.trim", "new", 0) // a duplicate
		emit(wire.SubmitAccepted, "prefill.progress", "", 9)
		emit(wire.SubmitAccepted, "kv.reset", "", 0)
		emit(wire.SubmitAccepted, "generation.progress", "", 1)
		time.Sleep(progressEvery / 2)
		emit(wire.SubmitCoalesced, "generation.progress", "", 5)
		time.Sleep(progressEvery)
		emit(wire.SubmitAccepted, "generation.progress", "", 4) // falling
		time.Sleep(progressEvery)
		emit(wire.SubmitAccepted, "generation.progress", "", 6)
		emit(wire.SubmitAccepted, "generation.completed", "", 0)
		emit(wire.SubmitTerminalFailed, "generation.failed", "", 0)
		emit(wire.SubmitRejectedCancelled, "kv.trim", "", 0)
		require.Equal(t, []string{"kv.reset", "kv.trim new", "prefill.progress 9", "kv.reset", "generation.progress 5", "generation.progress 6", "generation.completed"}, story(replay(t, h, "")))
		require.EqualValues(t, 2, h.Status().ReducerRejected)

		time.Sleep(2 * healthEvery)
		require.True(t, slices.ContainsFunc(replay(t, h, ""), func(e wire.Event) bool { return e.Kind == "events.dropped" }))
	})
}

func TestFullLanesRefuseNewcomersButNoTerminal(t *testing.T) {
	var in ingress
	ops := make([]Operation, maxStates+1)
	for i := range ops {
		ops[i].id = uint64(i + 1)
		in.submit(&ops[i], occurrence{kind: wire.KindRequestReceived})
		in.submit(&ops[i], occurrence{kind: wire.KindDiagnosticWarningRaised})
	}
	require.Equal(t, [classes]uint64{state: 1, diagnostic: maxStates + 1 - maxDiagnostics}, in.lost)
	require.Equal(t, wire.SubmitCoalesced, in.submit(&ops[0], occurrence{kind: wire.KindRequestReceived}))
	require.Equal(t, wire.SubmitAccepted, in.submit(new(Operation), occurrence{kind: wire.KindNodeDraining}))
	for i := range ops {
		require.Equal(t, wire.SubmitAccepted, in.submit(&ops[i], occurrence{kind: wire.KindRequestCompleted}))
	}
}

func TestSlotsBindApplicationsAndNotPasses(t *testing.T) {
	inBubble(t, func(t *testing.T, h *Hub) {
		e := h.Emitter("app")
		for id := range uint64(maxRoots) {
			submit(t, e, wire.SubmitAccepted, &wire.Begin{Operation: id + 1})
		}
		const extra = maxRoots + 1
		submit(t, e, wire.SubmitUnreserved, &wire.Begin{Operation: extra})
		submit(t, e, wire.SubmitAccepted, &wire.Emit{Operation: extra, Kind: "generation.started"})
		submit(t, e, wire.SubmitDropped, &wire.Emit{Operation: extra, Kind: "generation.progress"})
		submit(t, e, wire.SubmitTerminalFailed, &wire.Emit{Operation: extra, Kind: "generation.completed"})
		passes(h, 3*maxStates)
		submit(t, e, wire.SubmitAccepted, &wire.Conclude{Operation: 1, Cancel: true})
		e.Close()
		status := h.Status()
		require.Equal(t, map[string]uint64{"request.completed": 3 * maxStates, "operation.abandoned": maxRoots - 1}, status.Terminals)
		require.Zero(t, status.SlotsUsed)
	})
}

func TestChildrenOutliveTheirRootBriefly(t *testing.T) {
	inBubble(t, func(t *testing.T, h *Hub) {
		e := h.Emitter("app")
		for _, f := range []wire.Frame{
			&wire.Begin{Operation: 1}, &wire.Begin{Operation: 2, Parent: 1}, &wire.Begin{Operation: 3, Parent: 1},
			&wire.Emit{Operation: 1, Kind: "generation.completed"},
		} {
			submit(t, e, wire.SubmitAccepted, f)
		}
		time.Sleep(childGrace - 1)
		submit(t, e, wire.SubmitAccepted, &wire.Emit{Operation: 2, Kind: "prefill.completed"})
		time.Sleep(time.Millisecond)
		submit(t, e, wire.SubmitTerminalFailed, &wire.Emit{Operation: 3, Kind: "prefill.completed"})
		require.Equal(t, []string{"generation.completed", "prefill.completed", "operation.abandoned its root ended, and it did not"}, story(replay(t, h, "")))
	})
}

func TestCursors(t *testing.T) {
	inBubble(t, func(t *testing.T, h *Hub) {
		h.Note(wire.KindNodeAccepting, nil)
		h.Receive(new(Operation), Pass{Client: "slow"}, time.Now())
		cursor := h.Status().Cursor
		passes(h, replayEvents/2)
		require.Len(t, replay(t, h, cursor), replayEvents)

		h.Note(wire.KindNodeDraining, nil)
		notices := replay(t, h, cursor)
		require.Equal(t, []string{"stream.gap", "stream.snapshot", "stream.health"}, story(notices))
		require.EqualValues(t, replayEvents+1, notices[0].Gap.Missed)
		require.Equal(t, []string{"node.accepting", "node.draining"}, story(notices[1].Snapshot.Conditions))
		require.Equal(t, []string{"request.received"}, story(notices[1].Snapshot.Operations))
		require.Empty(t, replay(t, h, notices[2].Cursor))
		require.NotNil(t, replay(t, h, wire.Cursor{Instance: 8, Seq: notices[2].Seq}.String())[0].Gap)
		require.ErrorIs(t, h.Stream(t.Context(), "", &wire.Subscribe{Cursor: notices[2].Cursor + "0"}, nil), wire.Invalid)

		time.Sleep(replayAge + 1)
		require.Empty(t, replay(t, h, ""))
	})
}

func TestSlowSubscribersAreCutOffAndOthersSeeAll(t *testing.T) {
	inBubble(t, func(t *testing.T, h *Hub) {
		follow := func(sink Sink) chan error {
			ended := make(chan error, 1)
			go func() { ended <- h.Stream(t.Context(), "test", &wire.Subscribe{Follow: true}, sink) }()
			synctest.Wait()
			return ended
		}
		stall := func(ctx context.Context, _ []wire.Event) error { <-ctx.Done(); return ctx.Err() }
		require.ErrorContains(t, <-follow(stall), "read nothing for 30s")

		var seen []wire.Event
		quick := follow(func(_ context.Context, batch []wire.Event) error { seen = append(seen, batch...); return nil })
		var slow chan error
		for range maxSubscribers - 1 {
			slow = follow(stall)
		}
		require.ErrorContains(t, <-follow(stall), "the limit")
		for range 10 {
			passes(h, 250)
			time.Sleep(2 * flushEvery)
		}
		require.ErrorContains(t, <-slow, "events behind")
		synctest.Wait()
		require.EqualValues(t, len(seen), seen[len(seen)-1].Seq)
		for range 40 {
			for range 250 {
				h.Receive(new(Operation), Pass{}, time.Now())
			}
			time.Sleep(2 * flushEvery)
		}
		h.Close(nil) // more than the window holds
		require.NoError(t, <-quick)
		require.Equal(t, []string{"request.failed the worker stopped", "node.stopped"}, story(seen[len(seen)-2:]))
	})
}

func TestEveryEventIsAccountedFor(t *testing.T) {
	kinds := []string{"generation.started", "kv.trim", "generation.progress", "generation.completed", "prefill.failed"}
	rapid.Check(t, func(t *rapid.T) {
		h := New(1)
		e, id := h.Emitter("app"), rapid.Uint64Range(0, 4)
		reserved := make(map[uint64]bool)
		handle := func(f wire.Frame) wire.Submission { _, result, _ := e.Handle(f); return result }
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				if result := handle(&wire.Begin{Operation: id.Draw(t, "op"), Parent: id.Draw(t, "parent")}); result.Result == wire.SubmitAccepted {
					reserved[result.Operation] = true
				}
			},
			"emit": func(t *rapid.T) {
				handle(&wire.Emit{Operation: id.Draw(t, "op"), Kind: rapid.SampledFrom(kinds).Draw(t, "kind"), Done: id.Draw(t, "done")})
			},
			"conclude": func(t *rapid.T) { handle(&wire.Conclude{Operation: id.Draw(t, "op")}) },
			"flush":    func(*rapid.T) { h.Status() },
		})
		h.Close(nil)
		for _, event := range replay(t, h, "") {
			if event.Operation != 0 && event.Kind != "node.stopped" {
				require.True(t, reserved[event.Operation], "%s came after the end", event.Kind)
				reserved[event.Operation] = event.Class != wire.ClassTerminal
			}
		}
		for op, open := range reserved {
			require.False(t, open, "operation %d never ended", op)
		}
		s := h.Status()
		for _, c := range classNames {
			require.Equal(t, s.Submitted[c], s.Published[c]+s.Coalesced[c]+s.Lost[c], c)
		}
		require.Zero(t, s.SlotsUsed)
	})
}
