package coordinator

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

const (
	// authorityFile, in the state folder, is the certificate with which clients such as curl verify the pool's key.
	authorityFile = "api-ca.pem"
	// streamPage is how many events a stream of the log reads at once.
	streamPage = 32
)

// API says where the HTTP API listens. With no address it is served in the state folder alone.
type API struct {
	Listen    string
	Cert, Key string // the site's files, in place of the pool's key
}

// listenAPI opens the API's listeners, and returns what serves them.
func (c *Coordinator) listenAPI(dir *statedir.Dir) (serve func(context.Context), _ error) {
	server := api.NewServer(api.Config{
		Coordinator: backend{c}, ID: c.id, Key: c.key, Identity: c.identity, Log: c.config.Log,
	})
	local, err := dir.Listen(api.SocketName)
	if err != nil {
		return nil, err
	}
	c.closers = append(c.closers, func() { _ = local.Close() })
	serveLocal := func(ctx context.Context) { c.running.Go(func() { server.ServeLocal(ctx, local) }) }
	if c.config.API.Listen == "" {
		return serveLocal, nil
	}
	secure, err := c.apiTLS(dir)
	if err != nil {
		return nil, fmt.Errorf("the API's certificate: %w", err)
	}
	remote, err := net.Listen("tcp", c.config.API.Listen)
	if err != nil {
		return nil, fmt.Errorf("the API: %w", err)
	}
	c.closers = append(c.closers, func() { _ = remote.Close() })
	c.apiAddress, err = trust.Advertised(remote, "")
	return func(ctx context.Context) {
		serveLocal(ctx)
		c.running.Go(func() { server.ServeTLS(ctx, remote, secure) })
	}, err
}

func (c *Coordinator) apiTLS(dir *statedir.Dir) (*tls.Config, error) {
	if site := c.config.API; site.Cert != "" {
		return api.SiteTLS(site.Cert, site.Key)
	}
	advertised, _, _ := net.SplitHostPort(c.address)
	listening, _, _ := net.SplitHostPort(c.config.API.Listen)
	name, _ := os.Hostname()
	secure, authority, err := api.PoolTLS(c.key, []string{advertised, listening, name, "localhost", "127.0.0.1", "::1"})
	if err != nil {
		return nil, err
	}
	return secure, dir.Write(authorityFile, authority)
}

// APIAddress returns where the API listens for the holders of tokens. It is empty if the API is off.
func (c *Coordinator) APIAddress() string { return c.apiAddress }

// backend is the api.Coordinator.
type backend struct{ c *Coordinator }

func (b backend) Current() (*state.State, <-chan struct{}) { return b.c.log.current() }
func (b backend) Refresh(ctx context.Context) error        { return b.c.log.refresh(ctx) }
func (b backend) Lease() context.Context                   { return b.c.life.Load() }
func (b backend) Leading() bool                            { return b.c.leading.Load() }

func (b backend) Append(ctx context.Context, origin string, decide api.Decision) error {
	return b.c.log.append(ctx, origin, decide)
}

func (b backend) Warnings() []string {
	if warning, _ := b.c.warning.Load().(string); warning != "" {
		return []string{warning}
	}
	return nil
}

func (b backend) Heartbeat(session string) *state.Beat {
	stored, _ := b.c.beats.Load(session)
	beat, _ := stored.(*state.Beat)
	return beat
}

func (b backend) Records(ctx context.Context, after uint64) (records []*state.Record, compacted bool, _ error) {
	l := b.c.log
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	page, err := l.client.Get(ctx, l.at("log", after+1), clientv3.WithRange(l.at("log", after+1+streamPage)))
	if err != nil {
		return nil, false, etcdError(err)
	} else if len(page.Kvs) == 0 || string(page.Kvs[0].Key) != l.at("log", after+1) {
		return nil, true, nil
	}
	for _, pair := range page.Kvs {
		record, _, err := l.decode(ctx, pair.Value, page.Header.Revision)
		if err != nil {
			return nil, false, fmt.Errorf("the pool's log: %w", err)
		}
		records = append(records, record)
	}
	return records, false, nil
}
