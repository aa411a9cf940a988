package worker

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Config configures a worker. Only Name is needed; a zero field takes its
// default.
type Config struct {
	// Name is the worker's name on this host, and the first part of its
	// channels' and keys' addresses.
	Name string
	// Dir is the runtime directory. By default it is $TENSORFERRY_DIR, else
	// $XDG_RUNTIME_DIR/tensorferry, else a folder in the temporary directory.
	Dir string
	// Device is "cpu", "cuda:N", or "auto": the first GPU if there is one, and
	// otherwise CPU mode.
	Device string
	// CopyPath says how a GPU copies. "auto" measures the batch call against the
	// loop, "all" lets the kernels compete too, and "batch", "loop", "kernel" and
	// "packed" force one.
	CopyPath string
	// Standalone says that the models run in other processes. The worker then
	// makes no context on a GPU in exclusive-process mode, which allows only one.
	Standalone bool

	// Arena is the size to which shared memory may grow: 4 GiB by default.
	Arena int64
	// Segment is the step by which it grows: 256 MiB by default.
	Segment int64
	// FirstSegment, if less than Segment, is the size with which it starts. Its
	// steps then double until they reach Segment.
	FirstSegment int64
	// RetireAfter is how long an empty segment is kept: 30 s by default.
	RetireAfter time.Duration
	// Spill is a directory for passes that a full arena has kept waiting for
	// SpillAfter, 100 ms by default. Without it they wait on.
	Spill      string
	SpillAfter time.Duration

	// ChannelLimit bounds the unfinished bytes that this worker's clients may
	// have in one channel. By default it is 1 GiB, or a quarter of a larger arena.
	ChannelLimit int64

	// Cache bounds the bytes of the caches' entries, and of the weights that the worker has pulled
	// from its peers, together. By default it is half of the arena.
	Cache int64
	// CacheDisk bounds the evicted entries that move to the directory Spill. The default is the arena's size.
	CacheDisk int64

	// Labels describe the worker to jobs and to graphs, beside those of its device.
	// Work that does not ask for all the MandatoryLabels is kept away.
	Labels, MandatoryLabels []string
	// Memory is the bytes that a pool may promise to the nodes of graphs here. By default it is what is
	// free when the worker starts: on its GPU, or else on its host, whose workers then share that.
	Memory int64
	// MaxJobs bounds the jobs that it runs at once: 256 by default.
	MaxJobs int
	// Runners are the only commands that it ever starts.
	Runners []Runner

	// HTTP, unless empty, is the address at which to serve metrics, probes and
	// events. A bare port binds to loopback. Pprof adds Go's profiles.
	HTTP  string
	Pprof bool

	// Listen, as HOST:PORT, puts the worker in a pool. It then needs Join, a token,
	// or the credential that it has stored in the folder State. Advertise is the
	// address that others dial, if that is not Listen.
	Listen, Advertise, Join, State string
	// PlainData allows unencrypted bulk data with peers that allow it too.
	PlainData bool
	// Transport is "tls", the default, or "ucx" for unencrypted bulk data by RDMA with peers that ask for it too.
	Transport string
	// UCXDevices are the RDMA ports or network interfaces that UCX may use, of which it takes
	// those nearest to the GPU. The default is the device that has the worker's address.
	UCXDevices []string
	// PeerTimeout is how long another host may be silent: 10 s by default.
	PeerTimeout time.Duration

	// DrainTimeout bounds a drain: 30 s by default.
	DrainTimeout time.Duration
	// IdleExit, unless zero, closes Done once the worker has been that long with
	// no client, no unfinished pass and no key. The embedding program is no client.
	IdleExit time.Duration
	// Reload, unless nil, answers `tensorferry reload`. It should read the
	// configuration again and hand it to apply, which takes over ChannelLimit,
	// Cache, the labels, MaxJobs, Runners and DrainTimeout, or fails and changes nothing.
	Reload func(apply func(Config) error) ReloadReport
	// SharedSettings, unless nil, takes the settings of `tensorferry cluster config`, by key. It should lay
	// the program's own over them, hand the result to apply, and return the keys that its own override.
	// Without it, the worker refuses them. It is never called at the same time as itself or Reload.
	SharedSettings func(settings map[string]string, apply func(Config) error) (overridden []string, err error)

	// Log takes the worker's log. By default that is slog.Default().
	Log *slog.Logger
}

func (c Config) withDefaults() (Config, error) {
	if c.DrainTimeout < 0 {
		return c, fmt.Errorf("the drain timeout, %v, is negative", c.DrainTimeout)
	}
	if c.IdleExit < 0 {
		return c, fmt.Errorf("the idle time, %v, is negative", c.IdleExit)
	}
	if c.Pprof && c.HTTP == "" {
		return c, wire.Errorf(wire.Invalid, "pprof needs an HTTP address")
	}
	if c.Listen == "" && (c.Join != "" || c.State != "" || c.Advertise != "") {
		return c, wire.Errorf(wire.Invalid, "a worker in a pool needs an address to listen on")
	}
	c.Transport = cmp.Or(c.Transport, transportTLS)
	switch {
	case c.Transport != transportTLS && c.Transport != transportUCX:
		return c, wire.Errorf(wire.Invalid, "transport %q is neither tls nor ucx", c.Transport)
	case c.Transport == transportUCX && c.Listen == "":
		return c, wire.Errorf(wire.Invalid, "the transport ucx is for a worker in a pool, with an address to listen on")
	case c.Transport != transportUCX && len(c.UCXDevices) > 0:
		return c, wire.Errorf(wire.Invalid, "UCX's devices are named, but the transport is not ucx")
	}
	c.PeerTimeout = cmp.Or(c.PeerTimeout, state.DefaultSilence)
	if c.PeerTimeout < 2*state.BeatEvery {
		return c, wire.Errorf(wire.Invalid, "the peer timeout, %v, is less than two heartbeats, %v",
			c.PeerTimeout, 2*state.BeatEvery)
	}
	if c.ChannelLimit < 0 {
		return c, fmt.Errorf("the channel limit, %d, is negative", c.ChannelLimit)
	}
	if c.Memory < 0 {
		return c, wire.Errorf(wire.Invalid, "the memory for nodes, %d, is negative", c.Memory)
	}
	if c.Cache < 0 || c.CacheDisk < 0 || c.MaxJobs < 0 {
		return c, wire.Errorf(wire.Invalid, "the cache's budget or the limit on jobs is negative")
	}
	if err := label.Check(slices.Concat(c.Labels, c.MandatoryLabels)); err != nil {
		return c, err
	}
	for i, runner := range c.Runners {
		if err := runner.Check(c.Runners[:i]); err != nil {
			return c, err
		}
	}
	c.CopyPath = cmp.Or(c.CopyPath, "auto")
	if paths := []string{"auto", "all", "batch", "loop", "kernel", "packed"}; !slices.Contains(paths, c.CopyPath) {
		return c, wire.Errorf(wire.Invalid, "copy path %q is not one of %s", c.CopyPath, strings.Join(paths, ", "))
	}
	c.Device = cmp.Or(c.Device, "auto")
	if _, err := parseGPU(c.Device); err != nil && c.Device != "auto" && c.Device != "cpu" {
		return c, err
	}
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 30*time.Second)
	c.Arena = cmp.Or(c.Arena, arena.DefaultCapacity)
	c.ChannelLimit = cmp.Or(c.ChannelLimit, max(1<<30, c.Arena/4))
	c.Cache = cmp.Or(c.Cache, c.Arena/2)
	c.CacheDisk = cmp.Or(c.CacheDisk, c.Arena)
	c.MaxJobs = cmp.Or(c.MaxJobs, 256)
	c.Log = cmp.Or(c.Log, slog.Default()).With("worker", c.Name)
	return c, nil
}
