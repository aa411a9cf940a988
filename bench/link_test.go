package bench

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheCheckOfALinkFindsAnyWrongByte(t *testing.T) {
	sent := newLinkPasses(minLinkSize)
	want := sent.of(secondSide, 2)
	arrived := newLinkPasses(minLinkSize).of(secondSide, 2)
	require.NoError(t, compareTensors(arrived, want))
	total := 0
	for _, one := range arrived {
		total += len(one.Data)
		one.Data[len(one.Data)-1]++
		require.ErrorContains(t, compareTensors(arrived, want), "wrong bytes")
		one.Data[len(one.Data)-1]--
	}
	require.Equal(t, minLinkSize, total)
	require.Error(t, compareTensors(arrived[:3], want))
	require.Error(t, compareTensors(sent.of(secondSide, 1), want), "the pass that had the space before")
	require.Error(t, compareTensors(sent.of(firstSide, 2), want), "this end's own pass")
}

func TestTheCheckOfALinkWarnsOfTheEndWithoutRDMA(t *testing.T) {
	fast, slow := LinkEnd{"a", "mlx5_0:1", true}, LinkEnd{"b", "eth0", false}
	report := newLinkReport([]string{"ucx"}, [2]map[string]linkFindings{{"ucx": {End: fast, GBps: 1}}, {"ucx": {End: slow, GBps: 2}}})
	require.Equal(t, []LinkResult{{Transport: "ucx", From: fast, To: slow, GBps: 2}, {Transport: "ucx", From: slow, To: fast, GBps: 1}}, report.Results)
	require.Len(t, report.Warnings, 1)
	require.Contains(t, report.Warnings[0], "on b, so it used TCP on eth0")
}
