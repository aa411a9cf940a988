// Package coordinator keeps a pool's log in etcd, admits workers, and tells them
// of each other. It is the only importer of etcd.
//
// Any coordinator may append an event, by a transaction on the log's head. Only
// the elected leader runs sagas and compacts. Heartbeats end at the coordinator
// that gets them; only what they change is written.
package coordinator

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

// DefaultStable is how long a graph's workers must be ready before it is deployed.
const DefaultStable = time.Second

// Config configures a coordinator. Listen and State are needed.
type Config struct {
	Listen, Advertise string
	State             string
	Etcd              Etcd
	API               API
	Stable, Silence   time.Duration
	Log               *slog.Logger
}

// Coordinator is a running coordinator.
type Coordinator struct {
	config     Config
	id         string // it lasts as long as its state folder
	life       atomic.Pointer[life]
	address    string
	apiAddress string
	key        ed25519.PrivateKey
	identity   *trust.Identity
	log        *eventLog
	leading    atomic.Bool
	failures   lobby.Tally  // of refused joins
	warning    atomic.Value // a string about etcd's quota, which may be empty
	beats      sync.Map     // of sessions to their latest *state.Beat

	stop    context.CancelFunc
	running sync.WaitGroup
	closers []func()
}

// Start starts a coordinator, and returns once it serves.
func Start(ctx context.Context, config Config) (_ *Coordinator, err error) {
	config.Stable = cmp.Or(config.Stable, DefaultStable)
	config.Silence = cmp.Or(config.Silence, state.DefaultSilence)
	config.Log = cmp.Or(config.Log, slog.Default())
	running, stop := context.WithCancel(context.Background())
	c := &Coordinator{config: config, stop: stop}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	dir, err := statedir.Claim(config.State)
	if err != nil {
		return nil, err
	}
	c.closers = append(c.closers, dir.Release)
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, err
	}
	c.closers = append(c.closers, func() { _ = listener.Close() })
	c.address, err = trust.Advertised(listener, config.Advertise)
	if err != nil {
		return nil, err
	} else if err := c.open(ctx, dir); err != nil {
		return nil, err
	}
	serveAPI, err := c.listenAPI(dir)
	if err != nil {
		return nil, err
	}
	c.running.Go(func() { c.log.follow(running, func(err error) { c.warn(running, err) }) })
	c.running.Go(func() { c.campaign(running) })
	if len(config.Etcd.URLs) > 0 {
		c.running.Go(func() { c.watchQuota(running) })
	}
	start := time.Now()
	for c.life.Load() == nil {
		if ctx.Err() != nil || time.Since(start) > etcdTimeout {
			return nil, errors.Join(errors.New("etcd grants no lease"), ctx.Err())
		}
		time.Sleep(time.Millisecond)
	}
	c.running.Go(func() { trust.Serve(running, listener, &c.running, c.serveWorker) })
	serveAPI(running)
	return c, nil
}

func (c *Coordinator) open(ctx context.Context, dir *statedir.Dir) error {
	client, closeEtcd, err := openEtcd(ctx, c.config)
	if err != nil {
		return err
	}
	c.closers = append(c.closers, closeEtcd)
	log, key, err := openLog(ctx, client, c.config.Etcd.prefix())
	if err != nil {
		return err
	}
	c.identity, err = trust.NewIdentity(key)
	if err != nil {
		return fmt.Errorf("the pool's key: %w", err)
	}
	c.log, c.key = log, key
	id, err := dir.Read("id")
	if errors.Is(err, os.ErrNotExist) {
		id = []byte(rand.Text()[:8])
		err = dir.Write("id", id)
	}
	c.id = string(id)
	return err
}

// Address returns where workers reach the coordinator.
func (c *Coordinator) Address() string { return c.address }

// Close stops the coordinator. Its workers go on, and find another if there is one.
func (c *Coordinator) Close() {
	c.stop()
	c.running.Wait()
	for _, closer := range slices.Backward(c.closers) {
		closer()
	}
	c.closers = nil
}

func (c *Coordinator) warn(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		c.config.Log.Warn("cannot keep the pool's state", "cause", err)
	}
}
