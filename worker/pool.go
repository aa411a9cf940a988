package worker

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/boot"
	"github.com/tensorferry/tensorferry/internal/cluster"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/peer"
	"github.com/tensorferry/tensorferry/internal/pool"
	"github.com/tensorferry/tensorferry/internal/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// deployPatience is how long a deploy waits for the pool to activate a graph whose workers are all there.
const deployPatience = 10 * time.Second

// membership joins a worker's parts to its pool. It is the pool.Host.
type membership struct {
	*pool.Member
	w       *Worker
	address string
	labels  []string
	plain   bool
}

func (w *Worker) joinPool(config Config) *Fault {
	if config.Listen == "" {
		return nil
	}
	refused := func(err error) *Fault {
		return &Fault{Kind: boot.InvalidIdentity, Err: err, Fix: "give --join a token from `tensorferry token create`, and each worker a --state folder of its own"}
	}
	member, err := pool.Open(pool.Config{Name: w.name, Token: config.Join, State: config.State, Silence: config.PeerTimeout, Log: w.log, Events: w.events})
	if err != nil {
		return refused(err)
	}
	m := &membership{Member: member, w: w, labels: append([]string{}, config.Labels...), plain: config.PlainData}
	w.pool = m
	if err := m.listen(config); err != nil {
		return &Fault{Kind: boot.TransportEndpoint, Err: err, Fix: "give --listen a free port on an address of this host, and --advertise one that other hosts can dial"}
	}
	info := w.device.Info()
	if err := m.Join(m, m.address, cluster.Profile{Device: info.Name, DeviceBytes: info.MemoryBytes, ArenaBytes: config.Arena}); pool.Refused(err) {
		return refused(err)
	} else if err != nil {
		return &Fault{Kind: boot.TransportEndpoint, Err: err, Fix: "start the coordinator, and check that this host can reach the address that it advertises"}
	}
	w.learn(boot.PoolJoinBegun)
	return nil
}

func (m *membership) listen(config Config) error {
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return err
	}
	if m.address, err = trust.Advertised(listener, config.Advertise); err == nil {
		err = m.w.mesh.JoinPool(&peer.Pool{
			Identity: m.Identity, Key: m.Key, CurvePublic: m.CurvePublic, CurveSecret: m.CurveSecret,
			Address: m.address, Members: func() map[string]*cluster.Worker { return m.View().Workers },
			Beat: m.Beat, Silence: config.PeerTimeout, Plain: config.PlainData,
		}, listener, m.w.poller)
	}
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	return nil
}

func (m *membership) Beat() cluster.Beat {
	beat := cluster.Beat{Version: wire.Version, Software: software, Labels: m.labels}
	beat.Draining, beat.FreeBytes = m.w.core.Beat()
	return beat
}

var software = cluster.Software()

func (m *membership) Runners() (runners []cluster.Runner) {
	m.w.core.Runners(func(graph, node string, running bool, lastEnd string) {
		r := cluster.Runner{Graph: graph, Node: node, Status: "starting"}
		if running {
			r.Status = "running"
		} else if lastEnd != "" {
			r.Status, r.Reason = "failed", lastEnd
		}
		runners = append(runners, r)
	})
	return runners
}

func (m *membership) Edges() []cluster.Edge { return m.w.mesh.Edges() }

func (m *membership) Changed(old, now *pool.View) {
	for name, was := range old.Workers {
		if is := now.Workers[name]; is == nil || !bytes.Equal(is.Key, was.Key) {
			m.w.mesh.Drop(name, "it is no longer a member of the pool")
		}
	}
	for name, was := range old.Instances {
		if is := now.Instances[name]; is == nil || is.ID != was.ID {
			m.w.core.Uninstall(name, was.ID)
		}
	}
	for name, is := range now.Instances {
		if is.Deployed && is != old.Instances[name] {
			if err := m.w.core.Install(is.Source, is.ID); err != nil {
				m.w.log.Warn("cannot take a graph from the pool", "graph", name, "cause", err)
			}
		}
	}
}

func (m *membership) Expelled(why error) {
	m.w.events.Note(wire.KindNodeUnavailable, events.Because(why))
	m.w.end(&Fault{Kind: boot.InvalidIdentity, Err: fmt.Errorf("the pool has expelled worker %q: %w", m.w.name, why), Fix: "start it again with a new token"})
}

// deploy records a graph in the pool, and waits for it to come back if only the stable window is lacking.
func (m *membership) deploy(source []byte) error {
	g, err := spec.Compile("the graph file", source)
	if err != nil {
		return wire.Errorf(wire.Invalid, "%v", err)
	} else if _, ours := g.Worker(m.w.name); !ours {
		return wire.Errorf(wire.Invalid, "graph %q does not name worker %q", g.Name, m.w.name)
	} else if err := m.Call(cluster.Report{Deploy: source}); err != nil {
		return err
	}
	for start := time.Now(); time.Since(start) < deployPatience && m.w.closing.Err() == nil; time.Sleep(10 * time.Millisecond) {
		view := m.View()
		if instance := view.Instances[g.Name]; instance == nil || slices.ContainsFunc(instance.Workers, func(name string) bool { return !view.Workers[name].Connected() }) {
			break
		} else if instance.Deployed {
			return m.w.core.Install(instance.Source, instance.ID)
		}
	}
	return nil
}

func (m *membership) describe(status *Status) {
	if m == nil {
		return
	}
	status.Pool = m.Status()
	if status.Pool.Address, status.Pool.Labels = m.address, m.labels; status.Pool.Coordinator == "" {
		status.Warnings = append(status.Warnings, "no coordinator can be reached, so joins and revocations are not learnt of")
	}
	if m.plain {
		status.Warnings = append(status.Warnings, "bulk data may cross the network unencrypted")
	}
}
