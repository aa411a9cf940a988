package placer

import "maps"

// ledger counts the memory that a choice takes, and can go back to an earlier choice.
type ledger struct {
	*Problem
	held    map[Holding]int64
	used    []int64 // by memory
	short   int64
	changes []change
}

// change is some bytes that a node has taken on a worker.
type change struct {
	Holding
	bytes int64
}

func newLedger(p *Problem) ledger {
	l := ledger{Problem: p, held: make(map[Holding]int64), used: make([]int64, len(p.Free))}
	maps.Copy(l.held, p.Held)
	return l
}

// left returns the bytes of a worker's memory that are still free. It is negative if too many are taken.
func (l *ledger) left(worker int) int64 {
	memory := l.Workers[worker].Memory
	return l.Free[memory] - l.used[memory]
}

// lacks returns the bytes that a node has yet to take on a worker, to have some layers there.
func (l *ledger) lacks(worker int, n Node, layers int) int64 {
	if n.Bytes == 0 {
		return 0
	}
	return max(n.Bytes*int64(layers)-l.held[Holding{worker, n.ID}], 0)
}

// shortfall returns how much take would add to short.
func (l *ledger) shortfall(worker int, nodes []Node, layers int) int64 {
	var bytes int64
	for _, n := range nodes {
		bytes += l.lacks(worker, n, layers)
	}
	return max(bytes-max(l.left(worker), 0), 0)
}

// take gives the nodes their memory on a worker. Nodes without layers count as one layer.
func (l *ledger) take(worker int, nodes []Node, layers int) {
	for _, n := range nodes {
		if bytes := l.lacks(worker, n, layers); bytes > 0 {
			l.changes = append(l.changes, change{Holding{worker, n.ID}, bytes})
			l.add(Holding{worker, n.ID}, bytes)
		}
	}
}

// mark names the present choice, for undo.
func (l *ledger) mark() int { return len(l.changes) }

func (l *ledger) undo(mark int) {
	for _, c := range l.changes[mark:] {
		l.add(c.Holding, -c.bytes)
	}
	l.changes = l.changes[:mark]
}

func (l *ledger) add(h Holding, bytes int64) {
	l.short -= max(-l.left(h.Worker), 0)
	l.held[h] += bytes
	l.used[l.Workers[h.Worker].Memory] += bytes
	l.short += max(-l.left(h.Worker), 0)
}
