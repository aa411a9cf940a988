package termtext

// Column describes a column of a Table, and how it gives way on a narrow screen.
type Column struct {
	Title string
	Right bool // aligned to the right
	Least int  // unless zero, the width to which its cells may be cut
	Spare int  // unless zero, it may be left out; the highest goes first
}

// Table is rows under titles. The last cell of a short row runs on across the
// columns that the row lacks.
type Table struct {
	Columns []Column
	Rows    [][]Span
}

const gap = 2

// Add appends a row.
func (t *Table) Add(cells ...Span) { t.Rows = append(t.Rows, cells) }

// Lines returns the titles and then a line for each row, laid out for a width.
func (t *Table) Lines(width int) []Line {
	widths := t.fit(width)
	titles := make([]Span, len(t.Columns))
	for i, column := range t.Columns {
		titles[i] = Bold.Of(column.Title)
	}
	lines := []Line{t.line(titles, widths)}
	for _, row := range t.Rows {
		lines = append(lines, t.line(row, widths))
	}
	return lines
}

func (t *Table) runsOn(row []Span, i int) bool { return i == len(row)-1 && len(row) < len(t.Columns) }

func (t *Table) line(row []Span, widths []int) (line Line) {
	for i, cell := range row {
		if t.runsOn(row, i) {
			return append(line, cell)
		}
		if widths[i] == 0 {
			continue
		}
		cell.Text = cut(Escape(cell.Text), widths[i])
		if padding := widths[i] - Width(cell.Text); t.Columns[i].Right {
			line = append(line, spaces(padding), cell, spaces(gap))
		} else {
			line = append(line, cell, spaces(padding+gap))
		}
	}
	return line
}

// fit returns each column's width, which is zero if it is left out.
func (t *Table) fit(width int) []int {
	wanted := make([]int, len(t.Columns))
	for i, column := range t.Columns {
		wanted[i] = Width(column.Title)
		for _, row := range t.Rows {
			if i < len(row) && !t.runsOn(row, i) {
				wanted[i] = max(wanted[i], Width(row[i].Text))
			}
		}
	}
	if width == 0 {
		return wanted
	}
	widths, left := make([]int, len(wanted)), width+gap
	for i, column := range t.Columns {
		widths[i] = wanted[i]
		if column.Least > 0 {
			widths[i] = min(wanted[i], column.Least)
		}
		if widths[i] > 0 {
			left -= widths[i] + gap
		}
	}
	for left < 0 {
		spare, rank := -1, 0
		for i, column := range t.Columns {
			if widths[i] > 0 && column.Spare > rank {
				spare, rank = i, column.Spare
			}
		}
		if spare < 0 {
			break
		}
		left += widths[spare] + gap
		widths[spare] = 0
	}
	for i := range widths {
		if widths[i] > 0 && left > 0 {
			more := min(left, wanted[i]-widths[i])
			widths[i] += more
			left -= more
		}
	}
	return widths
}
