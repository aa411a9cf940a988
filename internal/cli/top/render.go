package top

import (
	"fmt"
	"math"
	"slices"

	tt "github.com/tensorferry/tensorferry/internal/cli/termtext"
)

// render returns the lines of a frame. On a screen with a height it has exactly that many.
func render(m *model, screen tt.Screen) []tt.Line {
	lines := []tt.Line{m.heading(screen.Width)}
	if len(m.workers) == 0 {
		lines = append(lines, nil)
		lines = append(lines, tt.Hang(nil,
			tt.Textf("No worker is running in %s. Start some with: tensorferry up", m.dir), screen.Width)...)
	}
	tables := []*tt.Table{m.workerTable(), m.channelTable(), m.cacheTable(), m.holderTable(), m.warningTable()}
	tables = slices.DeleteFunc(tables, func(t *tt.Table) bool { return len(t.Rows) == 0 })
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
		lines[screen.Height-1] = tt.Line{tt.Bold.Of("q"),
			tt.Dim.Of(fmt.Sprintf(" quits   every %v   %s", m.interval, m.dir))}
	}
	return lines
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
		rows[i] += more
		room -= cost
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

func (m *model) heading(width int) tt.Line {
	const title = "tensorferry"
	var staged, delivered float64
	rated := false
	for _, w := range m.serving {
		if w.rates != nil {
			staged += w.rates.bytesStaged
			delivered += w.rates.bytesDelivered
			rated = true
		}
	}
	text, clock := "  "+tt.Count(len(m.workers), "worker", "workers"), "  "+m.at.Format("15:04:05")
	if len(m.serving) < len(m.workers) {
		text += fmt.Sprintf(", %d serving", len(m.serving))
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
