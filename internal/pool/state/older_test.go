package state

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// downgraded has a worker connect again, with the first release.
func downgraded(t *testing.T, s *State, name string) *State {
	return apply(t, s, WorkerConnected{Name: name, Session: name, Via: "life", Software: "0.0.1", Protocol: wire.FirstVersion})
}

var upgradeA = `worker "a" runs tensorferry 0.0.1 (protocol version 1), which has no graphs with memory or layers; upgrade it to ` + wire.ThisBuild.String()

func TestLabelsChooseNoWorkerThatCannotCompileTheGraph(t *testing.T) {
	s := downgraded(t, offering(t, new(State), "a@1=8", "b@2=8"), "a")
	plain, split := chain(t, "g", "", "labels: gpu", "", "labels: gpu"), chain(t, "g", "layers: 2", "labels: gpu", "", "labels: gpu")
	require.Equal(t, "b b", placed(deploy(t, s, split), "g"))
	require.Equal(t, "a b", placed(deploy(t, s, plain), "g"))
	require.False(t, deploy(t, deploy(t, s, plain), split).Instances["g"].Has("a"), "it cannot take requests either")
	require.Equal(t, []string{`node "p" needs 2 workers with labels [gpu], and finds only 1`, upgradeA},
		s.Plan(chain(t, "g", "layers: 2, stages: 2", "labels: gpu", "", "labels: gpu")).Waits)
	_, err := s.Deploy(split, "a", false, epoch)
	require.ErrorContains(t, err, upgradeA)

	s = deploy(t, offering(t, s, "a@1=8"), split)
	require.Equal(t, "a b", placed(s, "g"))
	require.Equal(t, "b b", placed(settle(t, downgraded(t, s, "a"), new(Sagas)), "g"))
}

func TestAGraphWaitsForANamedWorkerThatCannotCompileIt(t *testing.T) {
	onlyB := offering(t, new(State), "b@2=8")
	addA := func(s *State) *State { return settle(t, downgraded(t, offering(t, s, "a@1=0"), "a"), new(Sagas)) }
	for _, workers := range [][2]string{{"a", "b"}, {"b", "a"}} {
		g := chain(t, "g", "memory: 1G", "workers: "+workers[0], "", "workers: "+workers[1])
		require.Equal(t, []string{upgradeA}, addA(onlyB).Plan(g).Waits)
		for _, s := range []*State{deploy(t, addA(onlyB), g), addA(deploy(t, onlyB, g))} {
			require.Equal(t, upgradeA, waits(s, "g"))
			require.False(t, s.Instances["g"].Deployed)
			require.True(t, settle(t, offering(t, s, "a@1=8"), new(Sagas)).Instances["g"].Deployed)
		}
	}
}
