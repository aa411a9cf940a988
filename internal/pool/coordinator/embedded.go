package coordinator

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"go.etcd.io/bbolt"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"go.uber.org/zap"
)

const startTimeout = time.Minute

// embedEtcd starts a server that listens nowhere, and is reached by function calls.
func embedEtcd(ctx context.Context, dir string, log *slog.Logger) (*clientv3.Client, func(), error) {
	// An etcd that was killed before its log named its own voter would wait for an election for ever.
	if neverServed(dir) {
		if err := os.RemoveAll(dir); err != nil {
			return nil, nil, fmt.Errorf("clear what an unfinished first start left: %w", err)
		}
	}
	config := embed.NewConfig()
	config.Dir, config.ListenClientUrls, config.ListenPeerUrls = dir, nil, nil
	config.TickMs, config.ElectionMs = 50, 250 // it is its own only voter
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModeRevision, "10000"
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(newEtcdLogger(log))
	server, err := startEtcd(config)
	if err != nil {
		return nil, nil, fmt.Errorf("the embedded etcd in %s: %w", dir, err)
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	select {
	case <-server.Server.ReadyNotify():
	case <-ctx.Done():
		server.Close()
		return nil, nil, fmt.Errorf("the embedded etcd in %s did not become ready: %w", dir, ctx.Err())
	}
	client := v3client.New(server.Server)
	return client, func() {
		_ = client.Close()
		server.Close()
	}, nil
}

// startEtcd returns as an error the panic with which etcd meets some kinds of damage, once it has logged them.
func startEtcd(config *embed.Config) (_ *embed.Etcd, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its files may be damaged, and are kept: %v", cause)
		}
	}()
	return embed.StartEtcd(config)
}

// neverServed reports whether no pool was ever made in etcd's folder. Both its database and its
// write-ahead log must show that. Whatever cannot be read may have served.
func neverServed(dir string) bool {
	return databaseIsEmpty(datadir.ToBackendFileName(dir)) && logHasNoPool(datadir.ToWALDir(dir))
}

func databaseIsEmpty(path string) (empty bool) {
	info, err := os.Stat(path)
	if err != nil || info.Size() == 0 {
		return err == nil || errors.Is(err, os.ErrNotExist)
	}
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return false
	}
	defer func() { _ = db.Close() }()
	_ = db.View(func(tx *bbolt.Tx) error {
		keys := tx.Bucket(schema.Key.Name())
		empty = keys == nil
		if !empty {
			first, _ := keys.Cursor().First()
			empty = first == nil
		}
		return nil
	})
	return empty
}

func logHasNoPool(dir string) bool {
	_, err := os.Stat(dir) // etcd gives the folder its name once it is whole
	if err != nil {
		return errors.Is(err, os.ErrNotExist)
	}
	log, err := wal.OpenForRead(zap.NewNop(), dir, &walpb.Snapshot{Index: new(uint64), Term: new(uint64)})
	if err != nil {
		return false
	}
	defer func() { _ = log.Close() }()
	_, _, entries, err := log.ReadAll()
	for _, entry := range entries {
		if bytes.Contains(entry.Data, []byte("/"+formatKey)) {
			return false
		}
	}
	return err == nil
}
