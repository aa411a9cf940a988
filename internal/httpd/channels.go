package httpd

import (
	"cmp"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxChannelLabels = 100
	otherChannels    = "(other)"
)

// channelLabels bounds the series that channels make. A name that gets a label
// keeps it for the worker's life: handing labels on would leave a new series in
// the scraper's database each time.
type channelLabels struct {
	mu    sync.Mutex
	named map[string]bool
}

// fold returns a row for each label, given the channels that exist now. Free
// labels go to the deepest channels. The rest are summed as otherChannels.
func (l *channelLabels) fold(channels []wire.ChannelStatus) map[string]wire.ChannelStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	deepestFirst := func(a, b wire.ChannelStatus) int { return cmp.Compare(b.Depth, a.Depth) }
	rows := map[string]wire.ChannelStatus{otherChannels: {}}
	for name := range l.named {
		rows[name] = wire.ChannelStatus{}
	}
	for _, channel := range slices.SortedStableFunc(slices.Values(channels), deepestFirst) {
		if len(l.named) < maxChannelLabels && channel.Name != otherChannels &&
			wire.CheckName("channel", channel.Name) == nil {
			l.named[channel.Name] = true
		}
		label := otherChannels
		if l.named[channel.Name] {
			label = channel.Name
		}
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
