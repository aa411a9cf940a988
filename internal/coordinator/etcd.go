package coordinator

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
)

// Etcd names the site's own etcd. With no URLs, one is embedded.
type Etcd struct {
	URLs          []string
	CA, Cert, Key string // files, for https
	Prefix        string // of all the pool's keys
}

// openEtcd returns a client, and what closes it.
func openEtcd(config Etcd, state string) (*clientv3.Client, func(), error) {
	if len(config.URLs) == 0 {
		return embedEtcd(filepath.Join(state, "etcd"))
	}
	options := clientv3.Config{
		Endpoints: config.URLs, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
	}
	if config.CA != "" || config.Cert != "" || config.Key != "" {
		var err error
		if options.TLS, err = (transport.TLSInfo{TrustedCAFile: config.CA, CertFile: config.Cert, KeyFile: config.Key}).ClientConfig(); err != nil {
			return nil, nil, fmt.Errorf("TLS for etcd: %w", err)
		}
	}
	client, err := clientv3.New(options)
	if err != nil {
		return nil, nil, fmt.Errorf("etcd: %w", err)
	}
	return client, func() { _ = client.Close() }, nil
}

// embedEtcd starts a server that listens nowhere, and is reached by function calls.
func embedEtcd(dir string) (*clientv3.Client, func(), error) {
	config := embed.NewConfig()
	config.Dir, config.ListenClientUrls, config.ListenPeerUrls = dir, nil, nil
	config.TickMs, config.ElectionMs = 50, 250 // it is its own only voter
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModeRevision, "10000"
	config.MaxRequestBytes = 4 << 20
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	server, err := embed.StartEtcd(config)
	if err != nil {
		return nil, nil, fmt.Errorf("the embedded etcd in %s: %w", dir, err)
	}
	select {
	case <-server.Server.ReadyNotify():
	case <-time.After(time.Minute):
		server.Close()
		return nil, nil, errors.New("the embedded etcd did not become ready")
	}
	client := v3client.New(server.Server)
	return client, func() {
		_ = client.Close()
		server.Close()
	}, nil
}
