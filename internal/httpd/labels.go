package httpd

import (
	"cmp"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxLabels  = 100
	otherLabel = "(other)"
)

// labels bounds the series that the names of channels, or of caches, make. A name that gets a label keeps
// it for the worker's life: handing labels on would leave a new series in the scraper's database each time.
type labels struct {
	mu    sync.Mutex
	named map[string]bool
}

// of returns a name's label, which is the name itself if it has one or one is free. It needs the lock.
func (l *labels) of(name string) string {
	if len(l.named) < maxLabels && name != otherLabel && wire.CheckName("label", name) == nil {
		l.named[name] = true
	}
	if l.named[name] {
		return name
	}
	return otherLabel
}

// emptyRows returns a zero for each label in use. It needs the lock.
func emptyRows[Row any](l *labels) map[string]Row {
	var zero Row
	rows := map[string]Row{otherLabel: zero}
	for name := range l.named {
		rows[name] = zero
	}
	return rows
}

// foldChannels returns a row for each label, given the channels that exist now. Free labels go to the deepest.
func (l *labels) foldChannels(channels []wire.ChannelStatus) map[string]wire.ChannelStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	deepestFirst := func(a, b wire.ChannelStatus) int { return cmp.Compare(b.Depth, a.Depth) }
	rows := emptyRows[wire.ChannelStatus](l)
	for _, channel := range slices.SortedStableFunc(slices.Values(channels), deepestFirst) {
		label := l.of(channel.Name)
		row := rows[label]
		row.Depth += channel.Depth
		row.Bytes += channel.Bytes
		row.Unfinished += channel.Unfinished
		row.Consumers += channel.Consumers
		row.OldestAgeSeconds = max(row.OldestAgeSeconds, channel.OldestAgeSeconds)
		rows[label] = row
	}
	return rows
}

// foldCaches does the same for caches. Free labels go to those with the most entries.
func (l *labels) foldCaches(caches []wire.NamedCacheStatus) map[string]wire.NamedCacheStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	largestFirst := func(a, b wire.NamedCacheStatus) int { return cmp.Compare(b.Entries, a.Entries) }
	rows := emptyRows[wire.NamedCacheStatus](l)
	for _, cache := range slices.SortedStableFunc(slices.Values(caches), largestFirst) {
		label := l.of(cache.Name)
		row := rows[label]
		row.Entries += cache.Entries
		row.Bytes += cache.Bytes
		row.DiskEntries += cache.DiskEntries
		row.DiskBytes += cache.DiskBytes
		row.Hits += cache.Hits
		row.Misses += cache.Misses
		row.Evictions += cache.Evictions
		rows[label] = row
	}
	return rows
}
