package bookkeeping

import "math/bits"

const (
	minListClass = 3
	maxListClass = 16
)

// listPool recycles the id lists of holds. Class c has lists of capacity 1<<c,
// so a short hold never pins a long list. A class keeps at most 1<<maxListClass
// ids' worth, which bounds what a burst leaves behind at about 7 MiB.
type listPool [maxListClass + 1][][]ID

func listClass(n int) int { return bits.Len(uint(max(n, 1<<minListClass) - 1)) }

// get returns a non-nil list of n arbitrary ids.
func (p *listPool) get(n int) []ID {
	class := listClass(n)
	if class > maxListClass {
		return make([]ID, n)
	}
	last := len(p[class]) - 1
	if last < 0 {
		return make([]ID, n, 1<<class)
	}
	list := p[class][last]
	p[class][last] = nil
	p[class] = p[class][:last]
	return list[:n]
}

// put takes back a list that get returned. It ignores nil.
func (p *listPool) put(list []ID) {
	class := listClass(cap(list))
	if list != nil && class <= maxListClass && len(p[class]) < 1<<(maxListClass-class) {
		p[class] = append(p[class], list)
	}
}
