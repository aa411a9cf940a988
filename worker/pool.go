package worker

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/pool/member"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/peer"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// deployTimeout is how long a deploy waits for the pool to activate a graph whose workers are all there.
const deployTimeout = 10 * time.Second

// membership joins a worker's parts to its pool. It is the member.Host.
type membership struct {
	*member.Member
	w        *Worker
	address  string
	plain    bool
	recorded chan struct{} // closed when recordJobs has returned
}

func (w *Worker) joinPool(config Config) *Fault {
	if config.Listen == "" {
		return nil
	}
	refused := func(err error) *Fault {
		return newFault(boot.InvalidIdentity, err,
			"give --join a token from `tensorferry token create`, and each worker a --state folder of its own")
	}
	joined, err := member.Open(member.Config{
		Name: w.name, Token: config.Join, State: config.State, Life: router.Prefix(w.name, w.generation),
		Silence: config.PeerTimeout, Log: w.log, Events: w.events,
	})
	if err != nil {
		return refused(err)
	}
	m := &membership{Member: joined, w: w, plain: config.PlainData}
	w.pool = m
	if err := m.listen(config); err != nil {
		return newFault(boot.TransportEndpoint, err,
			"give --listen a free port on an address of this host, and --advertise one that other hosts can dial")
	}
	device := member.Describe(w.device.Info(), w.dir.Path(), config.Arena, config.Memory)
	if err := m.Join(m, m.address, device); member.Incompatible(err) {
		return newFault(boot.InvalidIdentity, err, "run the same release on the coordinator and the worker")
	} else if member.Refused(err) {
		return refused(err)
	} else if err != nil {
		return newFault(boot.TransportEndpoint, err,
			"start the coordinator, and check that this host can reach the address that it advertises")
	}
	changed := w.jobs.Record()
	m.recorded = make(chan struct{})
	w.running.Go(func() { m.recordJobs(changed) })
	w.learn(boot.PoolJoinBegun)
	return nil
}

func (m *membership) listen(config Config) error {
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return err
	}
	m.address, err = trust.Advertised(listener, config.Advertise)
	if err == nil {
		pool := &peer.Pool{
			Identity: m.Identity, Key: m.Key, CurvePublic: m.CurvePublic, CurveSecret: m.CurveSecret,
			Address: m.address, Members: func() map[string]*state.Worker { return m.View().Workers },
			Beat: m.Beat, Silence: config.PeerTimeout, Plain: config.PlainData,
			Agent: m.w.newAgent(config).Serve, CoordinatorKey: m.PoolKey(),
		}
		if fabric := m.w.fabric.Fabric; fabric != nil {
			pool.Fabric, pool.FabricDevices = fabric, fabric.DeviceNames()
		}
		err = m.w.mesh.JoinPool(pool, listener, m.w.poller)
	}
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	return nil
}

func (m *membership) Beat() state.Beat {
	beat := state.Beat{Version: wire.ThisBuild.Version, Software: wire.ThisBuild.Software}
	beat.Labels = m.labels()
	beat.Draining, beat.FreeBytes = m.w.core.Beat()
	return beat
}

// labels has the automatic ones and the mandatory ones too.
func (m *membership) labels() []string {
	own := m.w.profile.Load()
	return own.With(label.Profile{Labels: own.Mandatory}).Labels
}

func (m *membership) Posts() []label.Post { return m.w.posts() }

func (m *membership) Serving() []uint64 { return m.w.graphs.Serving() }

func (m *membership) Edges() []state.Edge { return m.w.mesh.Edges() }

func (m *membership) Changed(old, now *member.View) {
	for name, was := range old.Workers {
		if is := now.Workers[name]; is == nil || !bytes.Equal(is.Key, was.Key) {
			m.w.mesh.Drop(name, "it is no longer a member of the pool")
		}
	}
	for name, was := range old.Instances {
		if is := now.Instances[name]; is == nil || is.First() != was.First() {
			m.w.graphs.Uninstall(name, was.ID)
		}
	}
	for name, is := range now.Instances {
		if is == old.Instances[name] {
			continue
		} else if err := m.install(is); err != nil {
			m.w.log.Warn("cannot take a graph from the pool", "graph", name, "cause", err)
		}
	}
}

// install gives the core an instance, after those that it replaces and that may still serve.
func (m *membership) install(instance *state.Instance) (err error) {
	for _, i := range instance.Generations() {
		if i.Deployed && i.Has(m.w.name) {
			err = m.w.graphs.Install(&wire.Deploy{
				Source: i.Source, Instance: i.ID, Replace: i.Origin != 0, Placement: i.Placement(),
			})
		}
	}
	return err
}

func (m *membership) Expelled(why error) {
	m.w.events.Note(wire.KindNodeUnavailable, events.Because(why))
	err := fmt.Errorf("the pool has expelled worker %q: %w", m.w.name, why)
	m.w.end(newFault(boot.InvalidIdentity, err, "start it again with a new token"))
}

// deploy records a graph in the pool, and waits for it to come back if only the stable window is lacking.
func (m *membership) deploy(g *spec.Graph, replace bool) error {
	if err := m.Call(state.Report{Deploy: g.Source, Replace: replace}); err != nil {
		return err
	}
	for start := time.Now(); time.Since(start) < deployTimeout && m.w.closing.Err() == nil; {
		view := m.View()
		instance := view.Instances[g.Name]
		gone := func(name string) bool { return !view.Workers[name].Connected() }
		if instance == nil || !instance.Placed() || slices.ContainsFunc(instance.Workers, gone) {
			break
		} else if instance.Deployed {
			return m.install(instance)
		} else if instance.Unplaced(view.Workers) != nil {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

func (m *membership) describe(status *Status) {
	if m == nil {
		return
	}
	status.Pool = m.Status()
	status.Pool.Address, status.Pool.Labels = m.address, m.labels()
	status.Pool.Links = m.w.mesh.Transports()
	m.w.fabric.describe(status)
	if status.Pool.Coordinator == "" {
		warn(status, "no coordinator can be reached, so joins and revocations are not learnt of")
	}
	if mismatch := m.Mismatch(); mismatch != nil {
		warn(status, "%v", mismatch)
	}
	if applied := m.AppliedSettings(); applied.Refused != 0 {
		warn(status, "version %d of the shared settings was refused: %s", applied.Refused, applied.Reason)
	}
	m.noteReplacements(status)
	if m.plain {
		warn(status, "bulk data may cross the network unencrypted")
	}
}

// noteReplacements adds what the pool waits for to the graphs that are here already.
func (m *membership) noteReplacements(status *Status) {
	view, serving := m.View(), m.w.graphs.Serving()
	for i := range status.Graphs {
		g := &status.Graphs[i]
		instance := view.Instances[g.Name]
		g.Missing = append(g.Missing, status.Pool.Pending[g.Name]...)
		delete(status.Pool.Pending, g.Name)
		if len(g.Missing) == 0 && instance != nil && instance.Prior != nil && !slices.Contains(serving, instance.ID) {
			g.Missing = append(g.Missing, "its replacement is on its way")
			g.Linking = true
		}
	}
}
