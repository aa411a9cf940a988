package coordinator

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wait"
)

// parseFormat reads the value of formatKey, and refuses a format that this release does not read.
func parseFormat(text string) (int, error) {
	version, err := strconv.Atoi(text)
	if err != nil {
		return 0, fmt.Errorf("the pool's state has the unknown format %.20q; it was left as it is", text)
	}
	if err := state.CheckFormat(version); err != nil {
		return 0, fmt.Errorf("%w; it was left as it is", err)
	}
	return version, nil
}

// raiseFormat takes a state of an older format over, once no older coordinator uses it. The lease of one that
// was killed takes a few seconds to end, so it waits for that.
func (l *eventLog) raiseFormat(ctx context.Context, from int) error {
	for start := time.Now(); ; {
		raised, err := l.tryRaiseFormat(ctx, from)
		if raised || err != nil {
			return err
		}
		if time.Since(start) > etcdTimeout || !wait.Sleep(ctx, 100*time.Millisecond) {
			return fmt.Errorf("the pool's state has format version %d, this tensorferry writes version %d, and a "+
				"coordinator of an older release still uses it; stop all of those first", from, state.FormatVersion)
		}
	}
}

// tryRaiseFormat changes formatKey and appends a FormatRaised in one transaction, if no coordinator has a lease.
func (l *eventLog) tryRaiseFormat(ctx context.Context, from int) (raised bool, _ error) {
	if err := l.refresh(ctx); err != nil {
		return false, err
	}
	s, _ := l.current()
	if s.Format == state.FormatVersion {
		return true, nil // another coordinator of this release was first
	}
	event := state.FormatRaised{Version: state.FormatVersion}
	record, err := state.NewRecord(s.Index+1, fmt.Sprint("format-", event.Version), "upgrade", time.Now(), event)
	if err != nil {
		return false, err
	}
	value, _ := json.Marshal(record)
	format, head := l.prefix+formatKey, l.prefix+"head"
	asking, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	done, err := l.client.Txn(asking).If(
		clientv3.Compare(clientv3.Value(format), "=", strconv.Itoa(from)),
		clientv3.Compare(clientv3.Value(head), "=", strconv.FormatUint(s.Index, 10)),
		clientv3.Compare(clientv3.CreateRevision(l.prefix+"leader/"), "=", 0).WithPrefix(),
	).Then(
		clientv3.OpPut(format, strconv.Itoa(state.FormatVersion)),
		clientv3.OpPut(head, strconv.FormatUint(record.Index, 10)),
		clientv3.OpPut(l.at("log", record.Index), string(value)),
	).Commit()
	if err != nil {
		return false, etcdError(err)
	}
	return done.Succeeded, l.refresh(ctx)
}

// storedSnapshot is a snapshot from format 2 on. One of format 1 is the bare state, so a coordinator of that
// format finds no index here and stops, where it would otherwise drop the fields that it does not know.
type storedSnapshot struct {
	Format int             `json:"snapshot_format"`
	State  json.RawMessage `json:"state"`
}

func encodeSnapshot(s *state.State) ([]byte, error) {
	encoded, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	return json.Marshal(storedSnapshot{state.FormatVersion, encoded})
}

func decodeSnapshot(whole []byte, index uint64) (*state.State, error) {
	damaged := fmt.Errorf("the pool's snapshot at event %d is damaged", index)
	stored := storedSnapshot{Format: 1}
	if err := json.Unmarshal(whole, &stored); err != nil {
		return nil, errors.Join(damaged, err)
	} else if err := state.CheckFormat(stored.Format); err != nil {
		return nil, err
	}
	if stored.Format > 1 {
		whole = stored.State
	}
	s := new(state.State)
	if err := json.Unmarshal(whole, s); err != nil || s.Index != index {
		return nil, errors.Join(damaged, err)
	}
	return s, nil
}
