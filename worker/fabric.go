package worker

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/transport/ucx"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// The values of Config.Transport.
const (
	transportTLS = "tls"
	transportUCX = "ucx"
)

// linkUpTime is how long the kernel may take to report that a link has come up.
const linkUpTime = 2 * time.Second

// fabric is a worker's use of UCX. Its methods do nothing until it is open.
type fabric struct {
	*ucx.Fabric
	log          *slog.Logger
	unregistered atomic.Pointer[error] // why UCX could not use a segment
}

// open starts UCX if it was asked for. It comes before the arena, whose segments it registers.
func (f *fabric) open(config Config, gpu string) *Fault {
	if config.Transport != transportUCX {
		return nil
	}
	choose := func() ([]ucx.Device, error) { return chooseDevices(config, gpu) }
	devices, err := backoff.Retry(context.Background(), choose,
		backoff.WithBackOff(backoff.NewConstantBackOff(linkUpTime/20)), backoff.WithMaxElapsedTime(linkUpTime))
	if err != nil {
		return newFault(boot.TransportEndpoint, err, "name devices of this host with --ucx-devices, as in mlx5_0")
	}
	f.Fabric, err = ucx.Open(devices)
	if err != nil {
		return newFault(boot.TransportEndpoint, err,
			"install UCX, put its libucp.so.0 on LD_LIBRARY_PATH, and check that `ucx_info -d` lists the device")
	}
	f.log = config.Log
	f.log.Info("bulk data may travel by UCX", "version", f.Version, "devices", f.DeviceNames())
	return nil
}

func (f *fabric) close() {
	if f.Fabric != nil {
		f.Close()
	}
}

func chooseDevices(config Config, gpu string) ([]ucx.Device, error) {
	host := ucx.Host{Sys: os.DirFS("/sys"), GPU: gpu}
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, one := range interfaces {
		if one.Flags&net.FlagRunning != 0 {
			host.Interfaces = append(host.Interfaces, one.Name)
		}
	}
	if len(config.UCXDevices) > 0 {
		return host.Choose(config.UCXDevices)
	}
	name, addresses := ownAddresses(config)
	own := trust.InterfaceOf(addresses...)
	if own == "" {
		return nil, fmt.Errorf("UCX has no device, since no network interface has the worker's address, %s", name)
	}
	if !slices.Contains(host.Interfaces, own) {
		return nil, fmt.Errorf("UCX cannot use %s, which has the worker's address, while its link is down", own)
	}
	return []ucx.Device{host.Default(own)}, nil
}

// ownAddresses returns the host that the worker listens on, or else the one that it advertises.
func ownAddresses(config Config) (name string, addresses []net.IP) {
	name, _, _ = net.SplitHostPort(config.Listen)
	if name == "" || net.ParseIP(name).IsUnspecified() {
		advertised, _, _ := net.SplitHostPort(config.Advertise)
		name = cmp.Or(advertised, strings.Trim(config.Advertise, "[]"))
	}
	if name != "" {
		addresses, _ = net.LookupIP(name)
		return name, addresses
	}
	name, _ = os.Hostname()
	addresses, _ = net.LookupIP(name)
	return name, slices.DeleteFunc(addresses, net.IP.IsLoopback) // to other hosts, the name means another address
}

// register lets UCX use a new segment. The bytes of one that it cannot use travel by TLS.
func (f *fabric) register(segment *arena.Segment) {
	if f.Fabric == nil {
		return
	}
	if err := f.Register(segment.Bytes()); err != nil {
		f.log.Warn("part of the arena cannot travel by UCX", "segment", segment.ID, "cause", err)
		f.unregistered.Store(&err)
	}
}

func (f *fabric) unregister(segment *arena.Segment) {
	if f.Fabric == nil {
		return
	}
	if err := f.Unregister(segment.Bytes()); err != nil {
		f.log.Warn("cannot take a segment from UCX", "segment", segment.ID, "cause", err)
	}
}

// checkRegistered refuses a start at which UCX could not use the arena's first segment.
func (f *fabric) checkRegistered() *Fault {
	if err := f.unregistered.Load(); err != nil {
		return newFault(boot.TransportEndpoint, *err, memlockFix)
	}
	return nil
}

const memlockFix = "lift the limit on locked memory (ulimit -l unlimited, docker run --ulimit memlock=-1)"

// describe adds UCX to the status of a worker in a pool, and warns wherever it is slower than it could be.
func (f *fabric) describe(status *Status) {
	if f.Fabric == nil {
		return
	}
	status.Pool.UCX = &wire.UCXStatus{Version: f.Version, Devices: f.DeviceNames(), RDMA: f.RDMA()}
	if !f.RDMA() {
		warn(status, "UCX has no RDMA device, so it uses TCP on %s, unencrypted", f.DeviceNames())
	}
	if err := f.unregistered.Load(); err != nil {
		warn(status, "part of the arena has had to travel by TLS, since %v; %s", *err, memlockFix)
	}
	var others []string
	for _, link := range status.Pool.Links {
		if link.Transport != transportUCX {
			others = append(others, link.Peer)
		}
	}
	if len(others) > 0 {
		warn(status, "the links to %s do not use UCX, since those workers have not asked for it",
			strings.Join(others, ", "))
	}
}
