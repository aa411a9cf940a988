package ucx

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// Device is a port of an RDMA adapter, such as mlx5_0:1, or a network interface on which UCX uses TCP.
type Device struct {
	Name string
	RDMA bool
}

// Host is what choosing devices needs to know of a host.
type Host struct {
	Sys        fs.FS    // the folder /sys
	Interfaces []string // that are running
	// GPU is the PCI address of the worker's GPU, or empty.
	GPU string
}

// Default returns the RDMA port behind a network interface, or else that interface.
func (h Host) Default(netInterface string) Device {
	for _, port := range h.activePorts() {
		adapter, number, _ := strings.Cut(port, ":")
		dir := path.Join("class/infiniband", adapter)
		names, _ := fs.Glob(h.Sys, path.Join(dir, "ports", number, "gid_attrs/ndevs/*"))
		roce := slices.ContainsFunc(names, func(name string) bool { return h.read(name) == netInterface })
		// An interface of IP over InfiniBand numbers its adapter's ports from 0.
		ipoib := h.read(path.Join(dir, "device/net", netInterface, "dev_port"))
		if roce || ipoib != "" && ipoib == fmt.Sprint(portNumber(number)-1) {
			return Device{port, true}
		}
	}
	return Device{netInterface, false}
}

func portNumber(text string) (n int) {
	_, _ = fmt.Sscan(text, &n)
	return n
}

// Choose checks the devices that a user has named, and returns the best: RDMA ports before
// interfaces, and of those the ones nearest to the GPU. An adapter's name stands for its active ports.
func (h Host) Choose(names []string) ([]Device, error) {
	var ports, interfaces []Device
	active := h.activePorts()
	for _, name := range names {
		found := len(ports)
		for _, port := range active {
			if port == name || strings.HasPrefix(port, name+":") {
				ports = append(ports, Device{port, true})
			}
		}
		if len(ports) > found {
			continue
		}
		if !slices.Contains(h.Interfaces, name) {
			return nil, fmt.Errorf("%.80q is neither an active RDMA port nor a running interface; this host has %s",
				name, strings.Join(slices.Concat(active, h.Interfaces), ", "))
		}
		interfaces = append(interfaces, Device{name, false})
	}
	if len(ports) == 0 {
		ports = interfaces
	}
	nearest := 0
	for _, d := range ports {
		nearest = max(nearest, h.nearness(d))
	}
	return slices.DeleteFunc(ports, func(d Device) bool { return h.nearness(d) < nearest }), nil
}

func (h Host) activePorts() (ports []string) {
	states, _ := fs.Glob(h.Sys, "class/infiniband/*/ports/*/state")
	for _, state := range states {
		if parts := strings.Split(state, "/"); strings.HasSuffix(h.read(state), " ACTIVE") {
			ports = append(ports, parts[2]+":"+parts[4])
		}
	}
	return ports
}

func (h Host) read(name string) string {
	text, _ := fs.ReadFile(h.Sys, name)
	return strings.TrimSpace(string(text))
}

// nearness counts what a device shares with the GPU: its NUMA node, and then each PCI bridge above both.
func (h Host) nearness(d Device) (shared int) {
	if h.GPU == "" {
		return 0
	}
	adapter, _, _ := strings.Cut(d.Name, ":")
	address := h.GPU[max(len(h.GPU)-len("0000:3b:00.0"), 0):] // a driver may give the domain eight digits
	gpu, device := path.Join("bus/pci/devices", strings.ToLower(address)), path.Join("class/net", adapter)
	if d.RDMA {
		device = path.Join("class/infiniband", adapter)
	}
	if node := h.read(gpu + "/numa_node"); node != "" && node == h.read(device+"/device/numa_node") {
		shared++
	}
	a, b := h.bridgesAbove(gpu), h.bridgesAbove(device)
	for i := 0; i < min(len(a), len(b)) && a[i] == b[i]; i++ {
		shared++
	}
	return shared
}

// bridgesAbove reads a link such as ../../devices/pci0000:00/0000:00:01.0/0000:01:00.0/net/eth0.
func (h Host) bridgesAbove(link string) []string {
	target, _ := fs.ReadLink(h.Sys, link)
	_, tree, _ := strings.Cut(target, "devices/")
	return strings.Split(tree, "/")
}
