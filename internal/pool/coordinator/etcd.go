package coordinator

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// Etcd names the site's own etcd. With no URLs, one is embedded.
type Etcd struct {
	URLs          []string
	CA, Cert, Key string // files, for https
	Prefix        string // of all the pool's keys
}

func (e Etcd) prefix() string { return strings.TrimSuffix(cmp.Or(e.Prefix, "/tensorferry"), "/") + "/" }

// tlsConfig is nil unless files were given.
func (e Etcd) tlsConfig() (*tls.Config, error) {
	if e.CA == "" && e.Cert == "" && e.Key == "" {
		return nil, nil
	}
	config, err := transport.TLSInfo{TrustedCAFile: e.CA, CertFile: e.Cert, KeyFile: e.Key}.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("TLS for etcd: %w", err)
	}
	return config, nil
}

// openEtcd returns a client, and what closes it.
func openEtcd(ctx context.Context, config Config) (*clientv3.Client, func(), error) {
	if len(config.Etcd.URLs) == 0 {
		return embedEtcd(ctx, filepath.Join(config.State, "etcd"), config.Log)
	}
	secure, err := config.Etcd.tlsConfig()
	if err != nil {
		return nil, nil, err
	}
	client, err := clientv3.New(clientv3.Config{
		Endpoints: config.Etcd.URLs, TLS: secure, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
	})
	if err != nil {
		return nil, nil, etcdError(err)
	}
	return client, func() { _ = client.Close() }, nil
}

// etcdError says where an error is from, and what to do about it.
func etcdError(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return fmt.Errorf("etcd has reached its quota: %w; its operator must compact and defragment it, "+
			"run `etcdctl alarm disarm`, and set %s", err, compactionSetting)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("etcd does not answer: %w", err)
	}
	return fmt.Errorf("etcd: %w", err)
}
