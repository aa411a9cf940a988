package top

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	tt "github.com/tensorferry/tensorferry/internal/termtext"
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

// Render returns a frame, a string for each line. On a screen with a height it
// has exactly that many.
func Render(m *Model, screen tt.Screen) []string {
	lines := []tt.Line{m.heading(screen.Width)}
	if len(m.workers) == 0 {
		lines = append(lines, nil)
		lines = append(lines, tt.Hang(nil, tt.Textf("No worker is running in %s. Start some with: tensorferry up", m.Dir), screen.Width)...)
	}
	tables := slices.DeleteFunc([]*tt.Table{m.workerTable(), m.channelTable(), m.holderTable(), m.warningTable()},
		func(t *tt.Table) bool { return len(t.Rows) == 0 })
	room := math.MaxInt
	if screen.Height > 0 {
		room = screen.Height - len(lines) - 1
	}
	for i, rows := range share(tables, room) {
		if rows > 0 {
			lines = append(append(lines, nil), shorten(tables[i], rows).Lines(screen.Width)...)
		}
	}
	if screen.Height > 0 {
		lines = append(lines, make([]tt.Line, screen.Height)...)[:screen.Height]
	}
	if screen.Height > 1 {
		lines[screen.Height-1] = tt.Line{tt.Bold.Of("q"), tt.Dim.Of(fmt.Sprintf(" quits   every %v   %s", m.Interval, m.Dir))}
	}
	frame := make([]string, len(lines))
	for i, line := range lines {
		frame[i] = line.Render(screen)
	}
	return frame
}

// share divides lines among tables, and returns the rows for each. The first is
// served first, and the others take turns. A table also costs a blank line and
// its titles.
func share(tables []*tt.Table, room int) []int {
	rows := make([]int, len(tables))
	grow := func(i int) bool {
		more, cost := 1, 1
		if rows[i] == 0 { // a row that only said "3 more" would be of no use
			more = min(2, len(tables[i].Rows))
			cost = more + 2
		}
		if rows[i] == len(tables[i].Rows) || cost > room {
			return false
		}
		rows[i], room = rows[i]+more, room-cost
		return true
	}
	for grew := len(tables) > 0; grew; {
		grew = grow(0)
		if !grew {
			for i := range tables {
				grew = grow(i) || grew
			}
		}
	}
	return rows
}

func shorten(t *tt.Table, rows int) *tt.Table {
	if hidden := len(t.Rows) - rows + 1; hidden > 1 {
		t.Rows = append(t.Rows[:rows-1], []tt.Span{tt.Dim.Of(fmt.Sprintf("… %d more", hidden))})
	}
	return t
}

func (m *Model) heading(width int) tt.Line {
	const title = "tensorferry"
	var staged, delivered float64
	serving, rated := 0, false
	for _, w := range m.workers {
		if w.Serving() {
			serving++
		}
		if w.rates != nil {
			staged += w.rates.bytesStaged
			delivered += w.rates.bytesDelivered
			rated = true
		}
	}
	text, clock := "  "+tt.Count(len(m.workers), "worker", "workers"), "  "+m.at.Format("15:04:05")
	if serving < len(m.workers) {
		text += fmt.Sprintf(", %d serving", serving)
	}
	totals := fmt.Sprintf("  in %s  out %s", tt.Speed(staged), tt.Speed(delivered))
	if rated && (width == 0 || tt.Width(title+text+totals) <= width) {
		text += totals
	}
	if width > 0 && tt.Width(title+text+clock) > width {
		clock = ""
	}
	return tt.Line{tt.Bold.Of(title), tt.Text(tt.Pad(text, width-len(title+clock))), tt.Dim.Of(clock)}
}

func (m *Model) workerTable() *tt.Table {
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

func (m *Model) channelTable() *tt.Table {
	var rows []owned
	for _, w := range m.workers {
		if !w.Serving() {
			continue
		}
		for _, c := range w.Channels {
			oldest, consumers := tt.Dim.Of("-"), number(c.Consumers)
			if c.Depth > 0 {
				oldest = age(c.OldestAgeSeconds)
			}
			if c.Depth > 0 && c.Consumers == 0 {
				consumers.Style = tt.Yellow
			}
			rows = append(rows, owned{c.OldestAgeSeconds, []tt.Span{
				tt.Text(w.Name + "/" + c.Name), number(c.Depth), size(c.Bytes), oldest, number(c.Unfinished), consumers}})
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

func (m *Model) holderTable() *tt.Table {
	var rows []owned
	for _, w := range m.workers {
		if !w.Serving() {
			continue
		}
		for _, h := range w.Holders {
			cells := []tt.Span{tt.Text(h.Name), tt.Text(w.Name), number(h.Tensors), size(h.Bytes), age(h.AgeSeconds)}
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

func (m *Model) warningTable() *tt.Table {
	t := &tt.Table{Columns: []tt.Column{{Title: "WARNINGS", Least: 8}}}
	for _, w := range m.workers {
		if !w.Serving() {
			continue
		}
		if w.WaitingSends > 0 {
			t.Add(tt.Yellow.Of(w.Name + ": " + tt.Count(w.WaitingSends, "send waits", "sends wait") + " for space or for a channel's limit"))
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

func number(n int) tt.Span     { return dimIf(n == 0, fmt.Sprint(n)) }
func size(bytes int64) tt.Span { return dimIf(bytes == 0, units.Size(bytes)) }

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
	levels, peak := []rune("▁▂▃▄▅▆▇█"), 1.0
	for _, value := range trend {
		peak = max(peak, value)
	}
	var b strings.Builder
	for _, value := range trend {
		b.WriteRune(levels[int(math.Round(value/peak*float64(len(levels)-1)))])
	}
	return tt.Cyan.Of(b.String())
}
