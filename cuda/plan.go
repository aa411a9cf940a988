package cuda

// Merge joins each copy with the next where both their host and their device
// ranges touch and neither has a pattern, and drops empty ones. It works in place.
func Merge(copies []Copy) []Copy {
	merged := copies[:0]
	for _, c := range copies {
		if len(c.Host) == 0 {
			continue
		}
		if n := len(merged); n > 0 {
			last := &merged[n-1]
			if last.Pattern == nil && c.Pattern == nil &&
				last.Device+Ptr(len(last.Host)) == c.Device && Adjacent(last.Host, c.Host) {
				last.Host = last.Host[:len(last.Host)+len(c.Host)]
				continue
			}
		}
		merged = append(merged, c)
	}
	return merged
}

// Adjacent reports whether b is not empty, starts where a ends and lies within
// a's capacity, so that a can be extended over it.
func Adjacent(a, b []byte) bool {
	return len(b) > 0 && cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0]
}
