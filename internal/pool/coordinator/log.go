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
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wait"
)

const (
	etcdTimeout = 10 * time.Second
	// By default, etcd limits a transaction to 128 operations and 1.5 MiB.
	maxAppend      = 100        // events in one
	maxAppendBytes = 1440 << 10 // their records
	partSize       = 512 << 10  // of a snapshot, or of a record that does not fit

	// An etcd that is not compacted keeps every snapshot for ever. So one is taken only after compactEvery
	// events, and only when they are compactRatio times as large as the last: snapshots add a fixed share.
	compactEvery = 1000
	compactRatio = 4
)

// formatKey is in the first write of every pool.
const formatKey = "format"

// eventLog is the pool's log in etcd, under a prefix:
//
//	format            the version of all this
//	key               the pool's private key
//	head              the index of the last event
//	log/INDEX         an event, or the id of its parts
//	parts/INDEX/ID/N  the parts of an event that did not fit its transaction
//	snapshot          the index of the latest snapshot
//	snapshots/INDEX/N its parts
//	leader/LEASE      the election
type eventLog struct {
	client *clientv3.Client
	prefix string

	writing sync.Mutex // one reader or writer at a time, so that this coordinator does not race itself

	mu      sync.Mutex
	state   *state.State
	changed chan struct{} // closed when state is replaced

	// Of the latest snapshot that was read or written here, and of the events since.
	snapshotIndex           atomic.Uint64
	snapshotBytes, logBytes atomic.Int64
}

// entry is a value under log/.
type entry struct {
	state.Record
	Parts string `json:"parts"`
}

// openLog refuses a newer format before it writes anything, takes an older one over, and returns the pool's key.
func openLog(ctx context.Context, client *clientv3.Client, prefix string) (*eventLog, ed25519.PrivateKey, error) {
	l := &eventLog{client: client, prefix: prefix, state: new(state.State), changed: make(chan struct{})}
	asking, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	key, ours := trust.NewKey(), strconv.Itoa(state.FormatVersion)
	format, keyName := prefix+formatKey, prefix+"key"
	found, err := client.Txn(asking).If(clientv3.Compare(clientv3.CreateRevision(format), "=", 0)).
		Then(clientv3.OpPut(format, ours), clientv3.OpPut(keyName, string(key)), clientv3.OpPut(prefix+"head", "0")).
		Else(clientv3.OpGet(format), clientv3.OpGet(keyName)).Commit()
	if err != nil {
		return nil, nil, fmt.Errorf("cannot open the pool's state: %w", etcdError(err))
	} else if !found.Succeeded {
		version, err := parseFormat(valueOf(found, 0))
		if err != nil {
			return nil, nil, err
		}
		key = []byte(valueOf(found, 1))
		if version < state.FormatVersion {
			return l, key, l.raiseFormat(ctx, version)
		}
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
func (l *eventLog) current() (*state.State, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state, l.changed
}

func (l *eventLog) publish(s *state.State) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.Index > l.state.Index {
		close(l.changed)
		l.changed = make(chan struct{})
		l.state = s
	}
}

// refresh applies the events that others have appended.
func (l *eventLog) refresh(ctx context.Context) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.catchUp(ctx)
}

func (l *eventLog) catchUp(ctx context.Context) (err error) {
	for more := true; more && err == nil; {
		more, err = l.readPage(ctx)
	}
	return err
}

// readPage takes the next events, or the snapshot that has replaced them.
func (l *eventLog) readPage(ctx context.Context) (more bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	s, _ := l.current()
	end := clientv3.GetPrefixRangeEnd(l.prefix + "log/")
	tail := clientv3.OpGet(l.at("log", s.Index+1), clientv3.WithRange(end), clientv3.WithLimit(1000))
	got, err := l.client.Txn(ctx).Then(clientv3.OpGet(l.prefix+"snapshot"), tail).Commit()
	if err != nil {
		return false, etcdError(err)
	}
	snapshot, _ := strconv.ParseUint(valueOf(got, 0), 10, 64)
	if snapshot > s.Index {
		return true, l.loadSnapshot(ctx, snapshot, got.Header.Revision)
	}
	page := got.Responses[1].GetResponseRange()
	records := make([]*state.Record, len(page.Kvs))
	size := 0
	for i, pair := range page.Kvs {
		record, stored, err := l.decode(ctx, pair.Value, got.Header.Revision)
		if err != nil {
			return false, fmt.Errorf("the pool's log: %w", err)
		}
		records[i] = record
		size += stored
	}
	s, err = s.Apply(records...)
	if err != nil {
		return false, fmt.Errorf("the pool's log: %w", err)
	}
	l.logBytes.Add(int64(size))
	l.publish(s)
	return page.More, nil
}

// decode returns the record that a value under log/ has or names, and the bytes that it takes in etcd.
func (l *eventLog) decode(ctx context.Context, value []byte, revision int64) (_ *state.Record, size int, _ error) {
	var e entry
	if err := json.Unmarshal(value, &e); err != nil || e.Parts == "" {
		return &e.Record, len(value), err
	}
	whole, err := l.getParts(ctx, l.at("parts", e.Index)+"/"+e.Parts, revision)
	if err != nil {
		return nil, 0, err
	}
	return &e.Record, len(value) + len(whole), json.Unmarshal(whole, &e.Record)
}

func (l *eventLog) loadSnapshot(ctx context.Context, index uint64, revision int64) error {
	whole, err := l.getParts(ctx, l.at("snapshots", index), revision)
	if err != nil {
		return err
	}
	s, err := decodeSnapshot(whole, index)
	if err != nil {
		return err
	}
	l.noteSnapshot(index, len(whole))
	l.publish(s)
	return nil
}

func (l *eventLog) getParts(ctx context.Context, folder string, revision int64) (whole []byte, _ error) {
	parts, err := l.client.Get(ctx, folder+"/", clientv3.WithPrefix(), clientv3.WithRev(revision))
	if err != nil {
		return nil, etcdError(err)
	}
	for _, part := range parts.Kvs {
		whole = append(whole, part.Value...)
	}
	return whole, nil
}

func (l *eventLog) putParts(ctx context.Context, folder string, whole []byte, fence ...clientv3.Cmp) error {
	for i, part := range slices.Collect(slices.Chunk(whole, partSize)) {
		if err := l.fenced(ctx, fence, clientv3.OpPut(fmt.Sprintf("%s/%06d", folder, i), string(part))); err != nil {
			return err
		}
	}
	return nil
}

func (l *eventLog) fenced(ctx context.Context, fence []clientv3.Cmp, ops ...clientv3.Op) error {
	done, err := l.client.Txn(ctx).If(fence...).Then(ops...).Commit()
	if err != nil {
		return etcdError(err)
	}
	if !done.Succeeded {
		return errDeposed
	}
	return nil
}

var errDeposed = errors.New("this coordinator is no longer the leader")

// command turns a state into the events that should follow it, or refuses.
type command func(*state.State) ([]state.Event, error)

// append decides a command on the latest state, and returns once its events are
// stored. With a fence, they are stored only while that holds.
// If the command answers with a state.Search, that runs while other commands go on.
func (l *eventLog) append(ctx context.Context, origin string, decide command, fence ...clientv3.Cmp) error {
	for {
		err := l.appendInTurn(ctx, origin, decide, fence)
		search, needed := errors.AsType[state.Search](err)
		if !needed {
			return err
		}
		search()
	}
}

func (l *eventLog) appendInTurn(ctx context.Context, origin string, decide command, fence []clientv3.Cmp) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	l.writing.Lock()
	defer l.writing.Unlock()
	for fresh := false; ; fresh = true {
		s, _ := l.current()
		events, err := decide(s)
		if err == nil && len(events) > 0 {
			stored, err := l.store(ctx, s, origin, events[:min(len(events), maxAppend)], fence)
			if err != nil || stored && len(events) <= maxAppend {
				return err
			}
		} else if fresh { // a refusal must rest on the latest state too
			return err
		}
		if err := l.catchUp(ctx); err != nil {
			return err
		}
	}
}

// store appends events to s, and reports whether that was still the head.
func (l *eventLog) store(
	ctx context.Context, s *state.State, origin string, events []state.Event, fence []clientv3.Cmp,
) (bool, error) {
	id := rand.Text()
	if len(fence) > 0 { // a saga's events are the same whoever derives them
		id = fmt.Sprint("saga-", s.Index)
	}
	head, was := l.prefix+"head", strconv.FormatUint(s.Index, 10)
	var records []*state.Record
	for i, e := range events {
		record, err := state.NewRecord(s.Index+1+uint64(i), fmt.Sprint(id, ".", i), origin, time.Now(), e)
		if err != nil {
			return false, err
		}
		records = append(records, &record)
	}
	s, err := s.Apply(records...)
	if err != nil {
		return false, err
	}
	puts, size, err := l.encode(ctx, records, fence)
	if err != nil {
		return false, err
	}
	done, err := l.client.Txn(ctx).If(append(fence, clientv3.Compare(clientv3.Value(head), "=", was))...).
		Then(append(puts, clientv3.OpPut(head, strconv.FormatUint(s.Index, 10)))...).Else(clientv3.OpGet(head)).Commit()
	switch {
	case err != nil:
		return false, etcdError(err)
	case done.Succeeded:
		l.logBytes.Add(int64(size))
		l.publish(s)
	case valueOf(done, 0) == was:
		return false, errDeposed
	}
	return done.Succeeded, nil
}

// encode returns the puts of one transaction, and the records' size. What does not fit is stored ahead, in parts.
func (l *eventLog) encode(
	ctx context.Context, records []*state.Record, fence []clientv3.Cmp,
) (puts []clientv3.Op, size int, _ error) {
	room := maxAppendBytes
	for _, record := range records {
		value, _ := json.Marshal(record)
		size += len(value)
		if len(value) > room {
			id := rand.Text() // another coordinator may be storing parts for this index
			if err := l.putParts(ctx, l.at("parts", record.Index)+"/"+id, value, fence...); err != nil {
				return nil, 0, err
			}
			value, _ = json.Marshal(entry{state.Record{Index: record.Index}, id})
		}
		room -= len(value)
		puts = append(puts, clientv3.OpPut(l.at("log", record.Index), string(value)))
	}
	return puts, size, nil
}

func (l *eventLog) noteSnapshot(index uint64, size int) {
	l.snapshotIndex.Store(index)
	l.snapshotBytes.Store(int64(size))
	l.logBytes.Store(0)
}

func (l *eventLog) wantsSnapshot(s *state.State) bool {
	return s.Index >= l.snapshotIndex.Load()+compactEvery && l.logBytes.Load() >= compactRatio*l.snapshotBytes.Load()
}

// compact stores a snapshot of s, and deletes the events and snapshots before it.
func (l *eventLog) compact(ctx context.Context, s *state.State, fence clientv3.Cmp) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	whole, err := encodeSnapshot(s)
	if err != nil {
		return err
	}
	folder := l.at("snapshots", s.Index)
	if err := l.putParts(ctx, folder, whole, fence); err != nil {
		return err
	}
	err = l.fenced(ctx, []clientv3.Cmp{fence},
		clientv3.OpPut(l.prefix+"snapshot", strconv.FormatUint(s.Index, 10)),
		clientv3.OpDelete(l.at("log", 0), clientv3.WithRange(l.at("log", s.Index+1))),
		clientv3.OpDelete(l.at("parts", 0), clientv3.WithRange(l.at("parts", s.Index+1))),
		clientv3.OpDelete(l.at("snapshots", 0), clientv3.WithRange(folder)),
	)
	if err == nil {
		l.noteSnapshot(s.Index, len(whole))
	}
	return err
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
			if err := l.refresh(ctx); err != nil {
				failed(err)
				break
			}
		}
		cancel()
		wait.Sleep(ctx, 100*time.Millisecond)
	}
}
