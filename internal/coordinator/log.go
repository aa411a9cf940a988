package coordinator

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/cluster"
	"github.com/tensorferry/tensorferry/internal/trust"
)

const (
	etcdPatience  = 10 * time.Second
	maxAppend     = 100 // events in a transaction, which etcd limits to 128 operations
	snapshotChunk = 512 << 10
)

// eventLog is the pool's log in etcd, under a prefix:
//
//	format            the version of all this
//	key               the pool's private key
//	head              the index of the last event
//	log/INDEX         an event
//	snapshot          the index of the latest snapshot
//	snapshots/INDEX/N its parts
//	leader/LEASE      the election
type eventLog struct {
	client *clientv3.Client
	prefix string

	writing sync.Mutex // one reader or writer at a time, so that this coordinator does not race itself

	mu      sync.Mutex
	state   *cluster.State
	changed chan struct{} // closed when state is replaced
}

// openLog refuses a newer format before it writes anything, and returns the pool's key.
func openLog(ctx context.Context, client *clientv3.Client, prefix string) (*eventLog, ed25519.PrivateKey, error) {
	l := &eventLog{client: client, prefix: prefix, state: new(cluster.State), changed: make(chan struct{})}
	ctx, cancel := context.WithTimeout(ctx, etcdPatience)
	defer cancel()
	format, key := l.prefix+"format", trust.NewKey()
	found, err := client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(format), "=", 0)).
		Then(clientv3.OpPut(format, strconv.Itoa(cluster.FormatVersion)), clientv3.OpPut(l.prefix+"key", string(key)), clientv3.OpPut(l.prefix+"head", "0")).
		Else(clientv3.OpGet(format), clientv3.OpGet(l.prefix+"key")).Commit()
	if err != nil {
		return nil, nil, fmt.Errorf("etcd does not answer: %w", err)
	} else if !found.Succeeded {
		if version := valueOf(found, 0); version != strconv.Itoa(cluster.FormatVersion) {
			return nil, nil, fmt.Errorf("the pool's state has format version %.20s, and this tensorferry reads version %d; it was left as it is", version, cluster.FormatVersion)
		}
		key = []byte(valueOf(found, 1))
	}
	return l, key, l.refresh(ctx)
}

func valueOf(r *clientv3.TxnResponse, i int) string {
	if pairs := r.Responses[i].GetResponseRange().Kvs; len(pairs) > 0 {
		return string(pairs[0].Value)
	}
	return ""
}

func (l *eventLog) at(folder string, index uint64) string {
	return fmt.Sprintf("%s%s/%020d", l.prefix, folder, index)
}

// current returns the latest state known here, and a channel that is closed when there is a newer one.
func (l *eventLog) current() (*cluster.State, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state, l.changed
}

func (l *eventLog) publish(s *cluster.State) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.Index > l.state.Index {
		close(l.changed)
		l.state, l.changed = s, make(chan struct{})
	}
}

// refresh applies the events that others have appended.
func (l *eventLog) refresh(ctx context.Context) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.catchUp(ctx)
}

func (l *eventLog) catchUp(ctx context.Context) error {
	s, _ := l.current()
	for {
		tail := clientv3.OpGet(l.at("log", s.Index+1), clientv3.WithRange(clientv3.GetPrefixRangeEnd(l.prefix+"log/")), clientv3.WithLimit(1000))
		got, err := l.client.Txn(ctx).Then(clientv3.OpGet(l.prefix+"snapshot"), tail).Commit()
		if err != nil {
			return fmt.Errorf("etcd: %w", err)
		}
		if index, _ := strconv.ParseUint(valueOf(got, 0), 10, 64); index > s.Index { // what follows s has been compacted
			if s, err = l.loadSnapshot(ctx, index, got.Header.Revision); err != nil {
				return err
			}
			continue
		}
		events := got.Responses[1].GetResponseRange()
		for _, pair := range events.Kvs {
			var record cluster.Record
			if err = json.Unmarshal(pair.Value, &record); err == nil {
				s, err = s.Apply(&record)
			}
			if err != nil {
				return fmt.Errorf("the pool's log: %w", err)
			}
		}
		if l.publish(s); !events.More {
			return nil
		}
	}
}

func (l *eventLog) loadSnapshot(ctx context.Context, index uint64, revision int64) (*cluster.State, error) {
	parts, err := l.client.Get(ctx, l.at("snapshots", index)+"/", clientv3.WithPrefix(), clientv3.WithRev(revision))
	if err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	var whole []byte
	for _, part := range parts.Kvs {
		whole = append(whole, part.Value...)
	}
	s := new(cluster.State)
	if err := json.Unmarshal(whole, s); err != nil || s.Index != index {
		return nil, errors.Join(fmt.Errorf("the pool's snapshot at event %d is damaged", index), err)
	}
	return s, nil
}

var errDeposed = errors.New("this coordinator is no longer the leader")

// append decides a command on the latest state, and returns once its events are
// stored. With a fence, they are stored only while that holds.
func (l *eventLog) append(ctx context.Context, origin string, decide func(*cluster.State) ([]cluster.Event, error), fence ...clientv3.Cmp) error {
	ctx, cancel := context.WithTimeout(ctx, etcdPatience)
	defer cancel()
	l.writing.Lock()
	defer l.writing.Unlock()
	for id, fresh := rand.Text(), false; ; fresh = true {
		s, _ := l.current()
		events, err := decide(s)
		if len(fence) > 0 { // a saga's events are the same whoever derives them
			id = fmt.Sprint("saga-", s.Index)
		}
		if (err != nil || len(events) == 0) && fresh { // a refusal must rest on the latest state too
			return err
		} else if err == nil && len(events) > 0 {
			if stored, err := l.store(ctx, s, id, origin, events[:min(len(events), maxAppend)], fence); err != nil || stored && len(events) <= maxAppend {
				return err
			}
			id = rand.Text()
		}
		if err := l.catchUp(ctx); err != nil {
			return err
		}
	}
}

// store appends events to s, and reports whether that was still the head.
func (l *eventLog) store(ctx context.Context, s *cluster.State, id, origin string, events []cluster.Event, fence []clientv3.Cmp) (bool, error) {
	head, was := l.prefix+"head", strconv.FormatUint(s.Index, 10)
	var puts []clientv3.Op
	for i, e := range events {
		record, err := cluster.NewRecord(s.Index+1, fmt.Sprint(id, ".", i), origin, time.Now(), e)
		if err == nil {
			s, err = s.Apply(&record)
		}
		if err != nil {
			return false, err
		}
		encoded, _ := json.Marshal(record)
		puts = append(puts, clientv3.OpPut(l.at("log", s.Index), string(encoded)))
	}
	done, err := l.client.Txn(ctx).If(append(fence, clientv3.Compare(clientv3.Value(head), "=", was))...).
		Then(append(puts, clientv3.OpPut(head, strconv.FormatUint(s.Index, 10)))...).Else(clientv3.OpGet(head)).Commit()
	switch {
	case err != nil:
		return false, fmt.Errorf("etcd: %w", err)
	case done.Succeeded:
		l.publish(s)
	case valueOf(done, 0) == was:
		return false, errDeposed
	}
	return done.Succeeded, nil
}

// compact stores a snapshot of s, and deletes the events and snapshots before it.
func (l *eventLog) compact(ctx context.Context, s *cluster.State, fence clientv3.Cmp) error {
	ctx, cancel := context.WithTimeout(ctx, etcdPatience)
	defer cancel()
	fenced := func(ops ...clientv3.Op) error {
		done, err := l.client.Txn(ctx).If(fence).Then(ops...).Commit()
		if err == nil && !done.Succeeded {
			return errDeposed
		}
		return err
	}
	whole, err := json.Marshal(s)
	if err != nil {
		return err
	}
	folder := l.at("snapshots", s.Index)
	for i, part := range slices.Collect(slices.Chunk(whole, snapshotChunk)) {
		if err := fenced(clientv3.OpPut(fmt.Sprintf("%s/%06d", folder, i), string(part))); err != nil {
			return err
		}
	}
	return fenced(
		clientv3.OpPut(l.prefix+"snapshot", strconv.FormatUint(s.Index, 10)),
		clientv3.OpDelete(l.at("log", 0), clientv3.WithRange(l.at("log", s.Index+1))),
		clientv3.OpDelete(l.at("snapshots", 0), clientv3.WithRange(folder)),
	)
}

// follow keeps the state current until ctx ends. The watch only wakes it, so a
// gap or a compaction needs no case of its own.
func (l *eventLog) follow(ctx context.Context, failed func(error)) {
	for ctx.Err() == nil {
		watching, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
		for news := range l.client.Watch(watching, l.prefix+"head", clientv3.WithCreatedNotify()) {
			s, _ := l.current()
			if n := len(news.Events); n > 0 && string(news.Events[n-1].Kv.Value) == strconv.FormatUint(s.Index, 10) {
				continue
			}
			reading, stop := context.WithTimeout(ctx, etcdPatience)
			err := l.refresh(reading)
			if stop(); err != nil {
				failed(err)
				break
			}
		}
		cancel()
		pause(ctx, 100*time.Millisecond)
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
