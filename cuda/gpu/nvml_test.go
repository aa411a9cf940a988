package gpu

import (
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

func TestNVML(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: 2}) {
		return
	}
	const id = "face0203-0405-0607-0809-0a0b0c0d0e01"
	answer := func(n int, ret nvml.Return) func() (int, nvml.Return) {
		return func() (int, nvml.Return) { return n, ret }
	}
	newBoard := func() *mock.Device {
		return &mock.Device{
			RegisterEventsFunc:            func(uint64, nvml.EventSet) nvml.Return { return nvml.SUCCESS },
			GetNameFunc:                   func() (string, nvml.Return) { return "H100", nvml.SUCCESS },
			GetMemoryInfoFunc:             func() (nvml.Memory, nvml.Return) { return nvml.Memory{Total: 80 << 30, Used: 3 << 30}, nvml.SUCCESS },
			GetMaxPcieLinkGenerationFunc:  answer(5, nvml.SUCCESS),
			GetMaxPcieLinkWidthFunc:       answer(16, nvml.SUCCESS),
			GetCurrPcieLinkGenerationFunc: answer(1, nvml.SUCCESS),
			GetCurrPcieLinkWidthFunc:      answer(8, nvml.SUCCESS),
		}
	}
	knowing := func(uuid string, dev nvml.Device) *mock.Interface {
		return &mock.Interface{
			InitFunc:           func() nvml.Return { return nvml.SUCCESS },
			EventSetCreateFunc: func() (nvml.EventSet, nvml.Return) { return newEventSet(), nvml.SUCCESS },
			DeviceGetHandleByUUIDFunc: func(asked string) (nvml.Device, nvml.Return) {
				if asked != uuid {
					return nil, nvml.ERROR_NOT_FOUND
				}
				return dev, nvml.SUCCESS
			},
		}
	}
	openWith := func(t *testing.T, lib nvml.Interface) *Device {
		d, err := open(1, func() (nvml.Interface, error) { return initNVML(lib) })
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, d.Close()) })
		return d
	}

	t.Run("describes the GPU", func(t *testing.T) {
		board := newBoard()
		d := openWith(t, knowing("GPU-"+id, board))
		require.Equal(t, cuda.Info{
			Kind: cuda.KindCUDA, Ordinal: 1, Name: "H100", UUID: "GPU-" + id, MemoryBytes: 80 << 30, UsedBytes: 3 << 30, Driver: "13.0",
			PCIe: cuda.Link{Generation: 1, Width: 8}, MaxPCIe: cuda.Link{Generation: 5, Width: 16}, NUMANode: -1, CopyPath: "batch",
			PCIBusID: "FACE:01:00.0",
		}, d.Info())
		board.GetCurrPcieLinkGenerationFunc = answer(5, nvml.SUCCESS)
		require.Equal(t, 5, d.Info().PCIe.Generation)
	})

	t.Run("a MIG instance has its parent's link", func(t *testing.T) {
		instance := &mock.Device{
			GetNameFunc:       func() (string, nvml.Return) { return "H100 MIG 1g.10gb", nvml.SUCCESS },
			GetMemoryInfoFunc: func() (nvml.Memory, nvml.Return) { return nvml.Memory{}, nvml.ERROR_NO_PERMISSION },

			GetGpuInstanceIdFunc:                   answer(3, nvml.SUCCESS),
			GetDeviceHandleFromMigDeviceHandleFunc: func() (nvml.Device, nvml.Return) { return newBoard(), nvml.SUCCESS },
		}
		info := openWith(t, knowing("MIG-"+id, instance)).Info()
		require.Equal(t, "MIG-"+id, info.UUID)
		require.Equal(t, "H100 MIG 1g.10gb", info.Name)
		require.EqualValues(t, 16<<30, info.MemoryBytes)
		require.Equal(t, cuda.Link{Generation: 5, Width: 16}, info.MaxPCIe)
	})

	linkless := newBoard()
	linkless.GetMaxPcieLinkWidthFunc = answer(0, nvml.ERROR_NOT_SUPPORTED)
	// The mock panics on any call but Init.
	absent := &mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_LIBRARY_NOT_FOUND }}
	for _, c := range []struct {
		lib           nvml.Interface
		name, warning string
	}{
		{absent, "Fake GPU 1", "did not start"},
		{knowing("GPU-other", newBoard()), "Fake GPU 1", "does not know GPU-" + id},
		{knowing("GPU-"+id, linkless), "H100", "cannot read it"},
	} {
		t.Run(c.warning, func(t *testing.T) {
			info := openWith(t, c.lib).Info()
			require.Equal(t, c.name, info.Name)
			require.Equal(t, "GPU-"+id, info.UUID)
			require.Positive(t, info.MemoryBytes)
			require.Zero(t, info.PCIe)
			require.Zero(t, info.MaxPCIe)
			require.Len(t, info.Warnings, 1)
			require.Contains(t, info.Warnings[0], c.warning)
		})
	}
}
