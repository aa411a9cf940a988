package gpu

import (
	"fmt"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxa100"
	mockserver "github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

// dgx is NVML's view of the fake's eight GPUs, which it numbers backwards. GPU
// i has a link of i+1 lanes, and reports its Xids to whichever set it is in.
func dgx() (*mockserver.Server, nvmlLoader) {
	server := dgxa100.New()
	server.EventSetCreateFunc = func() (nvml.EventSet, nvml.Return) { return newEventSet(), nvml.SUCCESS }
	for index, device := range server.Devices {
		i, d := 7-index, device.(*mockserver.Device)
		generation := func() (int, nvml.Return) { return 4, nvml.SUCCESS }
		width := func() (int, nvml.Return) { return i + 1, nvml.SUCCESS }
		d.UUID = fake.UUID(i)
		d.GetMaxPcieLinkGenerationFunc, d.GetCurrPcieLinkGenerationFunc = generation, generation
		d.GetMaxPcieLinkWidthFunc, d.GetCurrPcieLinkWidthFunc = width, width
		d.RegisterEventsFunc = func(uint64, nvml.EventSet) nvml.Return { return nvml.SUCCESS }
	}
	return server, func() (nvml.Interface, error) { return initNVML(server) }
}

func TestList(t *testing.T) {
	for name, c := range map[string]struct {
		visible *string
		want    []int
	}{
		"all":        {nil, []int{0, 1, 2, 3, 4, 5, 6, 7}},
		"reordered":  {new("6,0,3"), []int{6, 0, 3}},
		"UUIDs":      {new(fake.UUID(5) + "," + fake.UUID(2)), []int{5, 2}},
		"a bad word": {new("1,-1,2"), []int{1}},
		"empty":      {new(""), nil},
	} {
		t.Run(name, func(t *testing.T) {
			if !fake.Rerun(t, fake.Options{Devices: 8, Visible: c.visible}) {
				return
			}
			_, load := dgx()
			infos, err := list(load)
			if c.want == nil {
				require.ErrorContains(t, err, "CUDA_VISIBLE_DEVICES")
				return
			}
			require.NoError(t, err)
			require.Len(t, infos, len(c.want))
			for ordinal, i := range c.want {
				link := cuda.Link{Generation: 4, Width: i + 1}
				require.Equal(t, cuda.Info{
					Kind: cuda.KindCUDA, Ordinal: ordinal, Name: "Mock NVIDIA A100-SXM4-40GB", UUID: fake.UUID(i),
					MemoryBytes: 40 << 30, Driver: "13.0", PCIe: link, MaxPCIe: link, NUMANode: -1,
					PCIBusID: fmt.Sprintf("FACE:%02X:00.0", i),
				}, infos[ordinal], fmt.Sprint("ordinal ", ordinal))
			}
			require.Zero(t, fake.Calls(t, "cuDevicePrimaryCtxRetain"))
		})
	}
}
