package boot

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAnyOrderOfInputsLatchesOneOutcome(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, seen := New("a"), map[Fact]bool{}
		var want Outcome
		var wantKind string
		faulty := rapid.Bool().Draw(t, "faulty")
		for _, input := range rapid.SliceOfN(rapid.IntRange(0, 9), 0, 80).Draw(t, "inputs") {
			var got, next Outcome
			var kind string
			switch f := Fact(input % 8); {
			case faulty && input == 8:
				got, next, kind = m.Fail(&Fault{Kind: ArenaConstruction, Err: errors.New("no")}), Faulted, ArenaConstruction
			case faulty && input == 9:
				got, next, kind = m.Confirm("b"), Faulted, InvalidIdentity
			default:
				if f == IDConfirmed {
					got = m.Confirm("a")
				} else {
					got = m.Learn(f)
				}
				if seen[f] = true; len(seen) == 8 {
					next = Available
				}
			}
			if want != 0 {
				require.Zero(t, got)
				continue
			}
			want, wantKind = next, kind
			require.Equal(t, want, got)
			require.Len(t, m.Missing(), 8-len(seen))
		}
		outcome, fault := m.Outcome()
		require.Equal(t, want, outcome)
		if want == Faulted {
			require.Equal(t, wantKind, fault.Kind)
		} else {
			require.Nil(t, fault)
		}
		require.ErrorIs(t, m.Admit("b"), wire.WrongWorker)
		if want == Available {
			require.NoError(t, errors.Join(m.Admit("a"), m.Admit("")))
		} else {
			require.ErrorIs(t, m.Admit("a"), wire.Unavailable)
		}
	})
}

func TestEachFactIsNeeded(t *testing.T) {
	for last := range facts {
		m := New("a")
		for f := range facts {
			if f != last {
				require.Zero(t, m.Learn(f))
			}
		}
		require.Equal(t, []string{last.String()}, m.Missing())
		require.ErrorContains(t, m.Admit("a"), last.String())
		require.Equal(t, Available, m.Learn(last))
		require.Zero(t, m.Fail(&Fault{Kind: WorkerStartup}))
		require.NoError(t, m.Admit("a"))
	}
}
