package doctor

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
)

func TestFindingsThatNeedHardware(t *testing.T) {
	link := func(generation, width int) Finding {
		return checkLink(cuda.Info{PCIe: cuda.Link{Generation: generation, Width: width}, MaxPCIe: cuda.Link{Generation: 5, Width: 16}})
	}
	on := func(node int) cuda.Info { return cuda.Info{Kind: cuda.KindCUDA, NUMANode: node} }
	for fix, findings := range map[string][]Finding{
		"":          {link(5, 16), checkNUMA(on(-1), 1, 0), checkNUMA(on(1), 2, 0), checkDriver([]cuda.Info{{Driver: "12.10"}}, nil)},
		"lanes":     {link(5, 8)},
		"BIOS":      {link(3, 16)},
		"numactl":   {checkNUMA(on(-1), 2, 0)},
		"of node 1": {checkNUMA(on(1), 2, 1<<30)},
		"12.8":      {checkDriver([]cuda.Info{{Driver: "12.4"}}, nil)},
	} {
		for _, f := range findings {
			require.Equal(t, fix == "", f.Level == OK, f)
			require.Contains(t, f.Fix, fix)
		}
	}
}
