package coretest

import (
	"flag"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// Check runs a property from a fresh seed, which it logs. In CI the seed is fixed, and -rapid.seed gives another.
func Check(t *testing.T, property func(*rapid.T)) {
	seed := flag.Lookup("rapid.seed").Value
	switch {
	case seed.String() != "0":
	case os.Getenv("CI") != "":
		require.NoError(t, seed.Set("1"))
	default:
		require.NoError(t, seed.Set(strconv.FormatUint(rand.Uint64()|1, 10)))
	}
	t.Logf("to repeat this run, add -rapid.seed=%s", seed)
	rapid.Check(t, property)
}

// Dice makes the choices of one step from one number, so that a failing run shrinks by whole steps.
type Dice struct{ *rand.Rand }

// NewDice returns dice for a step.
func NewDice(seed uint64) Dice { return Dice{rand.New(rand.NewPCG(seed, 0))} }

// OneIn is true once in n times.
func (d Dice) OneIn(n int) bool { return d.IntN(n) == 0 }

// Pick returns one of the choices, or zero if there is none.
func Pick[T any](d Dice, choices []T) (choice T) {
	if len(choices) > 0 {
		choice = choices[d.IntN(len(choices))]
	}
	return choice
}
