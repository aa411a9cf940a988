// Package config resolves a worker's settings from a YAML file, TENSORFERRY_*
// variables and flags, the later winning. All three derive from one table. A pool's
// shared settings fill in what none of them gives.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// Config holds a value for every setting.
type Config struct {
	Name, Device, CopyPath string

	Arena, Segment int64
	FirstSegment   int64 // zero is Segment
	RetireAfter    time.Duration
	Spill          string
	SpillAfter     time.Duration
	ChannelLimit   int64 // zero leaves it to the worker
	Cache          int64 // likewise
	CacheDisk      int64 // likewise

	Labels, MandatoryLabels []string
	MaxJobs                 int
	Runners                 []Runner

	Listen, Advertise, State string
	Join                     string `json:"-"` // a secret
	JoinFile                 string
	PlainData                bool
	Transport                string // "tls" or "ucx"
	UCXDevices               []string
	PeerTimeout              time.Duration
	Memory                   int64 // zero is what is free

	HTTP         string
	Pprof        bool
	DrainTimeout time.Duration
	IdleExit     time.Duration // zero is never
	LogLevel     slog.Level
	LogFormat    string // "text" or "json"
}

// Default returns the configuration in which nothing is set.
func Default() Config {
	return Config{
		Device:       "auto",
		CopyPath:     "auto",
		Arena:        arena.DefaultCapacity,
		Segment:      arena.DefaultSegmentSize,
		RetireAfter:  30 * time.Second,
		SpillAfter:   arena.DefaultSpillAfter,
		DrainTimeout: 30 * time.Second,
		Transport:    "tls",
		PeerTimeout:  10 * time.Second,
		MaxJobs:      256,
		LogLevel:     slog.LevelInfo,
		LogFormat:    "text",
	}
}

// The help of the flags that other commands have too.
const (
	DeviceHelp   = "the `DEVICE`: cpu, cuda:N, or auto for the first GPU if there is one"
	CopyPathHelp = "a GPU's copy `PATH`: auto measures batch against loop, all adds the kernels; " +
		"batch, loop, kernel or packed forces one"
)

// setting is a key of the file, and unless its value must be read from there, a flag of that name and a variable.
type setting struct {
	key   string
	value value
	live  bool   // a reload applies it
	needs string // a setting without which it does nothing
	help  string
}

// settings is the table. Its values point into c.
func (c *Config) settings() []setting {
	return []setting{
		{key: "name", value: text(&c.Name), help: "the worker's `NAME` on this host"},
		{key: "device", value: device(&c.Device), help: DeviceHelp},
		{key: "copy-path", value: choice(&c.CopyPath, "auto", "all", "batch", "loop", "kernel", "packed"),
			help: CopyPathHelp},
		{key: "arena", value: size(&c.Arena), help: "the `SIZE` to which shared memory may grow"},
		{key: "segment", value: size(&c.Segment), help: "the `SIZE` of the step by which it grows"},
		{key: "first-segment", value: size(&c.FirstSegment),
			help: "the `SIZE` with which it starts, and from which the steps double (default one segment)"},
		{key: "retire-after", value: duration(&c.RetireAfter), help: "keep an empty segment for this `DURATION`"},
		{key: "spill", value: text(&c.Spill), help: "a `DIR` for passes that do not fit a full arena"},
		{key: "spill-after", value: duration(&c.SpillAfter), needs: "spill",
			help: "a pass waits for the arena for this `DURATION` before it spills"},
		{key: "channel-limit", value: size(&c.ChannelLimit), live: true,
			help: "the `SIZE` of a channel's unfinished passes at which its senders wait " +
				"(default 1GiB, or a quarter of a larger arena)"},
		{key: "cache", value: size(&c.Cache), live: true,
			help: "the `SIZE` of the cache entries and pulled weights that it keeps (default half of the arena)"},
		{key: "cache-disk", value: size(&c.CacheDisk), needs: "spill",
			help: "the `SIZE` of the evicted entries that it keeps on disk (default the arena's size)"},
		{key: "label", value: labels(&c.Labels), live: true,
			help: "a `LABEL` that describes it to jobs and graphs; may be repeated"},
		{key: "mandatory-label", value: labels(&c.MandatoryLabels), live: true,
			help: "a `LABEL` that work must ask for to come here; may be repeated"},
		{key: "max-jobs", value: count(&c.MaxJobs, 1), live: true, help: "the `NUMBER` of jobs that it runs at once"},
		{key: "runners", value: commands(&c.Runners), live: true},
		{key: "listen", value: address(&c.Listen, false, "10.0.0.5:7410 or 0.0.0.0:7410"),
			help: "be in a pool, and serve its other hosts at `HOST:PORT`"},
		{key: "advertise", value: text(&c.Advertise), needs: "listen",
			help: "the `ADDR` that they dial, if it is not that: HOST or HOST:PORT"},
		{key: "join", value: text(&c.Join), needs: "listen",
			help: "a `TOKEN` from the pool's coordinator; other users can see a flag, but not TENSORFERRY_JOIN"},
		{key: "join-file", value: text(&c.JoinFile), needs: "listen", help: "a `FILE` that has the token"},
		{key: "state", value: text(&c.State), needs: "listen",
			help: "a `DIR` for the credential, with which it rejoins without a token"},
		{key: "plain-data", value: boolean(&c.PlainData), needs: "listen",
			help: "allow unencrypted bulk data with peers that allow it too, for a trusted fabric"},
		{key: "transport", value: choice(&c.Transport, "tls", "ucx"), needs: "listen",
			help: "the `NAME` of what moves tensors between hosts: tls, or ucx for RDMA on a trusted fabric"},
		{key: "ucx-devices", value: words(&c.UCXDevices), needs: "listen",
			help: "the `LIST` of devices of which UCX takes those nearest the GPU (default the one with its address)"},
		{key: "peer-timeout", value: duration(&c.PeerTimeout), needs: "listen",
			help: "another host counts as lost after this `DURATION` of silence"},
		{key: "memory", value: size(&c.Memory), needs: "listen",
			help: "the `SIZE` of the memory that graphs' nodes may need here (default what is free when it starts)"},
		{key: "http", value: address(&c.HTTP, true, "7450, 127.0.0.1:7450 or :7450"),
			help: "serve metrics, probes and events at `ADDR`: HOST:PORT, or a port on loopback"},
		{key: "pprof", value: boolean(&c.Pprof), needs: "http", help: "also serve Go's profiles under /debug/pprof/"},
		{key: "drain-timeout", value: duration(&c.DrainTimeout), live: true,
			help: "a drain gives up after this `DURATION`"},
		{key: "idle-exit", value: duration(&c.IdleExit),
			help: "exit after this `DURATION` with no client, no unfinished pass and no key (default never)"},
		{key: "log-level", value: level(&c.LogLevel), live: true,
			help: "the lowest `LEVEL` to log: debug, info, warn or error"},
		{key: "log-format", value: choice(&c.LogFormat, "text", "json"), live: true,
			help: "the log's `FORMAT`: text or json"},
	}
}

const prefix = "TENSORFERRY_"

func variable(key string) string {
	return prefix + strings.ToUpper(strings.ReplaceAll(key, "-", "_"))
}

// Change is what a reload would do to a running worker.
type Change struct {
	Next    Config   // the running configuration, with the live settings of the new one
	Changed []string // the keys of live settings that differ
	Restart []string // the keys of the others that differ
}

// Diff compares the configuration in force with one that was loaded.
func Diff(running, loaded Config) Change {
	change := Change{Next: running}
	wanted := loaded.settings()
	for i, s := range change.Next.settings() {
		have, want := s.value.field(), wanted[i].value.field()
		switch {
		case reflect.DeepEqual(have.Interface(), want.Interface()):
		case s.live:
			have.Set(want)
			change.Changed = append(change.Changed, s.key)
		default:
			change.Restart = append(change.Restart, s.key)
		}
	}
	return change
}

// ForWorker returns the configuration of one of several workers that share c:
// its ports are higher by index, but for port 0, and its state is in a folder of its name.
func (c Config) ForWorker(index int) (_ Config, err error) {
	for _, address := range []*string{&c.HTTP, &c.Listen, &c.Advertise} {
		*address, err = shift(*address, index)
		if err != nil {
			return c, err
		}
	}
	if c.State != "" {
		c.State = filepath.Join(c.State, c.Name)
	}
	return c, nil
}

func shift(address string, by int) (string, error) {
	host, text, err := net.SplitHostPort(address)
	if err != nil {
		host, text = "", address
	}
	port, _ := strconv.Atoi(text)
	if port == 0 {
		return address, nil
	} else if port+by >= 1<<16 {
		return "", fmt.Errorf("the address %s leaves no room for %d consecutive ports", address, by+1)
	}
	return net.JoinHostPort(host, strconv.Itoa(port+by)), nil
}

// Token returns the token that the settings give, if any.
func (c Config) Token() (string, error) {
	if c.Join != "" || c.JoinFile == "" {
		return c.Join, nil
	}
	data, err := yamlfile.Read(c.JoinFile)
	if err != nil {
		return "", fmt.Errorf("the token's file: %w", errors.Unwrap(err)) // its name could be a token, given by mistake
	}
	return yamlfile.Text(data), nil
}
