package cuda

// Merge joins each copy with the next where both their host and their device
// ranges touch and neither has a pattern, and drops empty ones. It works in place.
func Merge(copies []Copy) []Copy {
	n := 0
	for i := range copies {
		c := &copies[i]
		if len(c.Host) == 0 {
			continue
		}
		if n > 0 {
			last := &copies[n-1]
			if last.Device+Ptr(len(last.Host)) == c.Device && last.Pattern == nil && c.Pattern == nil && Adjacent(last.Host, c.Host) {
				last.Host = last.Host[:len(last.Host)+len(c.Host)]
				continue
			}
		}
		if n != i {
			copies[n] = *c
		}
		n++
	}
	return copies[:n]
}

// Adjacent reports whether b is not empty, starts where a ends and lies within
// a's capacity, so that a can be extended over it.
func Adjacent(a, b []byte) bool {
	return len(b) > 0 && cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0]
}
