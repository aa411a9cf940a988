package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// maxEntryName leaves room for the number that a batch puts before a tensor's name.
const maxEntryName = wire.MaxTensorName - len("65535/")

// Cache is the host's cache of one name. Goroutines may share it.
//
// A key is any 1 to 255 bytes. Give the keys of a prefix in order, head first: its
// tail is then evicted first. A miss is a short answer, and never an error.
type Cache struct {
	c    *Client
	name string
}

// CacheEntry is the tensors to keep under a key.
type CacheEntry struct {
	Key     string
	Tensors []tensor.Tensor
}

// Cache returns the host's cache of that name. Every worker of the host gives the same one.
func (c *Client) Cache(name string) *Cache { return &Cache{c, name} }

// Name returns the cache's name.
func (ca *Cache) Name() string { return ca.name }

// Match returns how many of the leading keys are present, here or on another host, and counts them as used.
func (ca *Cache) Match(ctx context.Context, keys ...string) (int, error) {
	return ca.count(ctx, wire.CacheMatch, keys)
}

// Clear removes the host's entries, and returns how many there were. Their readers keep their views.
func (ca *Cache) Clear(ctx context.Context) (int, error) { return ca.count(ctx, wire.CacheClear, nil) }

// Missing returns the keys that the host lacks, leading or not. Those are what Put would copy.
func (ca *Cache) Missing(ctx context.Context, keys ...string) (missing []string, _ error) {
	lacking, err := ca.lacking(ctx, keys)
	for i, lacks := range lacking {
		if lacks == 1 {
			missing = append(missing, keys[i])
		}
	}
	return missing, err
}

// Get returns the leading entries that are present, each as a pass. It brings those on disk or on
// another host into this host's memory, and copies no other. An entry is not evicted until its pass
// has been released, as CloseAll does.
func (ca *Cache) Get(ctx context.Context, keys ...string) ([]*Pass, error) {
	request, err := ca.request(wire.CacheGet, keys)
	if err != nil {
		return nil, err
	}
	a := ca.c.call(ctx, request.ID, request)
	if len(a.passes) == 0 {
		return nil, a.err
	}
	return handOver(ca.c, a.passes, false)
}

// Put copies the entries that the host lacks, in one batch, and returns how many it copied. A key that
// is present, or given twice, keeps its first value. Put never waits for room: it evicts, and leaves
// out the tail of what still does not fit. When it returns, the sources may change.
func (ca *Cache) Put(ctx context.Context, entries ...CacheEntry) (int, error) {
	keys := make([]string, len(entries))
	for i, e := range entries {
		if len(e.Tensors) == 0 {
			return 0, wire.Errorf(wire.Invalid, "entry %.80q has no tensors", e.Key)
		}
		if slices.ContainsFunc(e.Tensors, func(t tensor.Tensor) bool { return len(t.Name) > maxEntryName }) {
			return 0, wire.Errorf(wire.Invalid,
				"entry %.80q has a name above the limit of %d bytes", e.Key, maxEntryName)
		}
		keys[i] = e.Key
	}
	lacking, err := ca.lacking(ctx, keys)
	if err != nil {
		return 0, err
	}
	var positions []int
	seen := make(map[string]bool, len(keys))
	for i, key := range keys {
		if lacking[i] == 1 && !seen[key] {
			positions = append(positions, i)
		}
		seen[key] = true
	}
	for count, end := len(positions), len(entries); count > 0; end = positions[count] {
		err := ca.send(ctx, entries[:end], positions[:count])
		switch {
		case err == nil:
			return count, nil
		case errors.Is(err, ErrInvalid):
			return 0, blameEntry(ctx, entries, err)
		case !errors.Is(err, ErrFull) && !errors.Is(err, ErrNoMemory) && !errors.Is(err, ErrTooLarge):
			return 0, err
		}
		count /= 2
	}
	return 0, nil
}

// send sends the entries at some positions as one pass. The others count as used.
func (ca *Cache) send(ctx context.Context, entries []CacheEntry, positions []int) error {
	put := &wire.CachePut{Cache: ca.name, Keys: make([][]byte, len(entries)), Sent: make([]byte, len(entries))}
	for i, e := range entries {
		put.Keys[i] = []byte(e.Key)
	}
	var batch Message
	for number, i := range positions {
		put.Sent[i] = 1
		for _, t := range entries[i].Tensors {
			t.Name = strconv.Itoa(number) + "/" + t.Name
			batch.Tensors = append(batch.Tensors, t)
		}
	}
	return soleFailure(ca.c.enclose(ctx, put, batch, wire.Send{NoWait: true}).Accepted(context.Background()))
}

// blameEntry replaces the error of a batch with that of its first entry that is invalid by itself, if any is.
func blameEntry(ctx context.Context, entries []CacheEntry, ofBatch error) error {
	for _, e := range entries {
		b, err := describe(ctx, []Message{{Tensors: e.Tensors}})
		if err == nil {
			_, err = wire.ParseLayout(b.Frame.Passes[0].Table)
			b.Release()
		}
		if errors.Is(err, ErrInvalid) {
			return fmt.Errorf("entry %q: %w", e.Key, err)
		}
	}
	return ofBatch
}

// lacking returns a byte for each key, which is 1 if the host lacks it.
func (ca *Cache) lacking(ctx context.Context, keys []string) ([]byte, error) {
	reply, err := ca.ask(ctx, wire.CacheMissing, keys)
	if err != nil {
		return nil, err
	}
	if len(reply.Body) != len(keys) {
		return nil, unexpected(ca.c.worker, new(wire.CacheCall))
	}
	return reply.Body, nil
}

func (ca *Cache) count(ctx context.Context, verb wire.CacheVerb, keys []string) (int, error) {
	reply, err := ca.ask(ctx, verb, keys)
	if err != nil {
		return 0, err
	}
	return reply.Count, nil
}

func (ca *Cache) ask(ctx context.Context, verb wire.CacheVerb, keys []string) (*wire.Reply, error) {
	request, err := ca.request(verb, keys)
	if err != nil {
		return nil, err
	}
	return ca.c.ask(ctx, request.ID, request)
}

func (ca *Cache) request(verb wire.CacheVerb, keys []string) (*wire.CacheCall, error) {
	request := &wire.CacheCall{ID: ca.c.sender.NextID(), Cache: ca.name, Verb: verb, Keys: make([][]byte, len(keys))}
	for i, key := range keys {
		request.Keys[i] = []byte(key)
	}
	return request, wire.CheckCacheKeys(ca.name, request.Keys)
}
