package ucx

import (
	"io/fs"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

// twoSockets has a GPU beside adapter 0, adapter 1 behind another switch, and adapters 2 and 3 on the other socket.
func twoSockets(gpu string) Host {
	sys := fstest.MapFS{}
	file := func(name, text string) { sys[name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	link := func(name, to string) { sys[name] = &fstest.MapFile{Data: []byte(to), Mode: fs.ModeSymlink} }
	adapter := func(name, pci, node, state string) string {
		dir := "devices/" + pci + "/infiniband/" + name
		link("class/infiniband/"+name, "../../"+dir)
		link(dir+"/device", "../..")
		file("devices/"+pci+"/numa_node", node)
		file(dir+"/ports/1/state", state)
		return dir
	}
	link("bus/pci/devices/0000:3b:00.0", "../../../devices/pci0000:00/switch0/0000:3b:00.0")
	file("devices/pci0000:00/switch0/0000:3b:00.0/numa_node", "0")
	adapter("mlx5_0", "pci0000:00/switch0/nic", "0", "4: ACTIVE")
	file("devices/pci0000:00/switch0/nic/net/ib0/dev_port", "0")
	file(adapter("mlx5_1", "pci0000:40/switch1/nic", "0", "4: ACTIVE")+"/ports/1/gid_attrs/ndevs/2", "bond0.7")
	adapter("mlx5_2", "pci0000:80/switch2/nic", "1", "4: ACTIVE")
	file(adapter("mlx5_3", "pci0000:80/switch3/nic", "1", "1: DOWN")+"/ports/1/gid_attrs/ndevs/0", "eth3")
	return Host{Sys: sys, Interfaces: []string{"eth0", "ib0"}, GPU: gpu}
}

func TestTheDefaultIsTheRDMAPortBehindTheWorkersInterface(t *testing.T) {
	for name, want := range map[string]Device{
		"ib0": {"mlx5_0:1", true}, "bond0.7": {"mlx5_1:1", true}, "eth0": {"eth0", false}, "eth3": {"eth3", false},
	} {
		require.Equal(t, want, twoSockets("").Default(name))
	}
}

func TestOfTheNamedDevicesTheNearestAreChosen(t *testing.T) {
	choose := func(gpu string, names ...string) string {
		devices, err := twoSockets(gpu).Choose(names)
		if err != nil {
			return err.Error()
		}
		return (&Fabric{Devices: devices}).DeviceNames()
	}
	const gpu = "0000:3B:00.0"
	require.Equal(t, "mlx5_0:1", choose(gpu, "eth0", "mlx5_2", "mlx5_1:1", "mlx5_0"))
	require.Equal(t, "mlx5_1:1", choose("0000"+gpu, "mlx5_2", "mlx5_1"))
	require.Equal(t, "mlx5_2:1", choose(gpu, "eth0", "mlx5_2"))
	require.Equal(t, "mlx5_2:1,mlx5_1:1", choose("", "mlx5_2", "mlx5_1"))
	require.Equal(t, "ib0", choose(gpu, "ib0"))
	require.Equal(t, `"mlx5_3" is neither an active RDMA port nor a running interface; `+
		"this host has mlx5_0:1, mlx5_1:1, mlx5_2:1, eth0, ib0", choose(gpu, "mlx5_0", "mlx5_3"))
}
