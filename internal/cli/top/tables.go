package top

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	tt "github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	gaugeWidth = 10
	// An arena is shown as tight, and then as full, from these shares on.
	tight, full = 0.7, 0.9
	// oldSeconds is the age from which a hold or a waiting pass stands out.
	oldSeconds = 10
)

func (m *model) workerTable() *tt.Table {
	// The titles of the rates are as wide as their widest figures, so that the
	// columns stand still.
	t := &tt.Table{Columns: []tt.Column{
		{Title: "WORKER", Least: 8},
		{Title: "STATE"},
		{Title: "DEVICE", Least: 10, Spare: 6},
		{Title: "       IN", Right: true},
		{Title: " IN/s", Right: true, Spare: 3},
		{Title: "      OUT", Right: true, Spare: 1},
		{Title: "OUT/s", Right: true, Spare: 5},
		{Title: "ARENA", Spare: 4},
		{Title: "    USED", Right: true, Spare: 2},
		{Title: "LIMIT", Right: true, Spare: 7},
		{Title: "CLIENTS", Right: true, Spare: 8},
		{Title: tt.Pad("TREND", trendLength), Spare: 9},
	}}
	for _, w := range m.workers {
		if !w.Serving() {
			t.Add(tt.Text(w.Name), w.StateSpan(), tt.Text(w.Trouble()))
			continue
		}
		none := tt.Dim.Of("-")
		in, passesIn, out, passesOut := none, none, none, none
		if r := w.rates; r != nil {
			in, passesIn = rate(r.bytesStaged, tt.Speed), rate(r.passesStaged, tt.Rate)
			out, passesOut = rate(r.bytesDelivered, tt.Speed), rate(r.passesDelivered, tt.Rate)
		}
		t.Add(tt.Text(w.Name), w.StateSpan(), tt.Text(w.DeviceName()), in, passesIn, out, passesOut,
			gauge(w.Arena), size(w.Arena.UsedBytes), size(w.Arena.LimitBytes), number(w.Clients), sparkline(w.trend))
	}
	return t
}

// owned is something of a worker's, with its age.
type owned struct {
	age   float64
	cells []tt.Span
}

func oldestFirst(columns []tt.Column, rows []owned) *tt.Table {
	// Ages under a second are the churn of passes on their way, and sorting by
	// them would only shuffle the rows.
	slices.SortStableFunc(rows, func(a, b owned) int { return cmp.Compare(int64(b.age), int64(a.age)) })
	t := &tt.Table{Columns: columns}
	for _, row := range rows {
		t.Add(row.cells...)
	}
	return t
}

func (m *model) channelTable() *tt.Table {
	var rows []owned
	for _, w := range m.serving {
		for _, c := range w.Channels {
			oldest, consumers := tt.Dim.Of("-"), number(c.Consumers)
			if c.Depth > 0 {
				oldest = age(c.OldestAgeSeconds)
			}
			if c.Depth > 0 && c.Consumers == 0 {
				consumers.Style = tt.Yellow
			}
			rows = append(rows, owned{c.OldestAgeSeconds, []tt.Span{
				tt.Text(w.Name + "/" + c.Name), number(c.Depth), size(c.Bytes), oldest, number(c.Unfinished),
				consumers}})
		}
	}
	return oldestFirst([]tt.Column{
		{Title: "CHANNEL", Least: 16},
		{Title: "WAITING", Right: true},
		{Title: "   BYTES", Right: true, Spare: 1},
		{Title: "OLDEST", Right: true},
		{Title: "UNFINISHED", Right: true, Spare: 3},
		{Title: "CONSUMERS", Right: true, Spare: 2},
	}, rows)
}

func (m *model) cacheTable() *tt.Table {
	t := &tt.Table{Columns: []tt.Column{
		{Title: "CACHE", Least: 12},
		{Title: "WORKER", Least: 8, Spare: 1},
		{Title: "ENTRIES", Right: true, Spare: 3},
		{Title: "IN MEMORY", Right: true},
		{Title: " ON DISK", Right: true, Spare: 4},
		{Title: "HITS", Right: true},
		{Title: "MISSES", Right: true},
		{Title: "EVICTIONS", Right: true, Spare: 2},
	}}
	for _, w := range m.serving {
		for _, c := range w.Cache.Caches {
			t.Add(tt.Text(c.Name), tt.Text(w.Name), number(c.Entries), size(c.Bytes), size(c.DiskBytes),
				number(c.Hits), number(c.Misses), number(c.Evictions))
		}
	}
	return t
}

func (m *model) holderTable() *tt.Table {
	var rows []owned
	for _, w := range m.serving {
		for _, h := range w.Holders {
			cells := []tt.Span{tt.Text(h.Title()), tt.Text(w.Name), number(h.Tensors), size(h.Bytes), age(h.AgeSeconds)}
			rows = append(rows, owned{h.AgeSeconds, cells})
		}
	}
	return oldestFirst([]tt.Column{
		{Title: "HOLDER", Least: 16},
		{Title: "WORKER", Least: 8, Spare: 1},
		{Title: "TENSORS", Right: true, Spare: 2},
		{Title: "   BYTES", Right: true},
		{Title: "OLDEST", Right: true},
	}, rows)
}

func (m *model) warningTable() *tt.Table {
	t := &tt.Table{Columns: []tt.Column{{Title: "WARNINGS", Least: 8}}}
	for _, w := range m.serving {
		if w.WaitingSends > 0 {
			t.Add(tt.Yellow.Of(w.Name + ": " + tt.Count(w.WaitingSends, "send waits", "sends wait") +
				" for space or for a channel's limit"))
		}
		for _, warning := range w.Warnings {
			t.Add(tt.Yellow.Of(w.Name + ": " + warning))
		}
	}
	return t
}

func dimIf(idle bool, text string) tt.Span {
	if idle {
		return tt.Dim.Of(text)
	}
	return tt.Text(text)
}

func number[N int | uint64](n N) tt.Span { return dimIf(n == 0, fmt.Sprint(n)) }
func size(bytes int64) tt.Span           { return dimIf(bytes == 0, units.Size(bytes)) }

func rate(value float64, format func(float64) string) tt.Span {
	return dimIf(value == 0, format(value))
}

func age(seconds float64) tt.Span {
	if seconds >= oldSeconds {
		return tt.Yellow.Of(tt.Age(seconds))
	}
	return tt.Text(tt.Age(seconds))
}

func gauge(a wire.ArenaStatus) tt.Span {
	used := min(max(float64(a.UsedBytes)/float64(a.LimitBytes), 0), 1)
	style, filled := tt.Green, int(math.Ceil(used*gaugeWidth))
	switch {
	case used >= full:
		style = tt.Red
	case used >= tight:
		style = tt.Yellow
	}
	return style.Of(strings.Repeat("█", filled) + strings.Repeat("░", gaugeWidth-filled))
}

// sparkline draws rates against the highest of them.
func sparkline(trend []float64) tt.Span {
	levels := []rune("▁▂▃▄▅▆▇█")
	peak := slices.Max(append([]float64{1}, trend...))
	var b strings.Builder
	for _, value := range trend {
		b.WriteRune(levels[int(math.Round(value/peak*float64(len(levels)-1)))])
	}
	return tt.Cyan.Of(b.String())
}
