package runtime

// drain empties a list that may grow meanwhile.
func drain[T any](list *[]T, do func(*T)) {
	for i := 0; i < len(*list); i++ {
		do(&(*list)[i])
	}
	clear(*list)
	*list = (*list)[:0]
}

func at[T any](list []T, i uint32) (element T, ok bool) {
	if int(i) >= len(list) {
		return element, false
	}
	return list[i], true
}

// reuse returns n zero elements, in the memory of list if it has enough.
func reuse[T any](list []T, n int) []T {
	if n > cap(list) {
		return make([]T, n)
	}
	clear(list[:n])
	return list[:n]
}

func without[T comparable](list []T, element T) (_ []T, found bool) {
	for i := range list {
		if list[i] == element {
			return append(list[:i], list[i+1:]...), true
		}
	}
	return list, false
}

// spare takes the last of a list of unused values, or makes one.
func spare[T any](list *[]*T) *T {
	if n := len(*list); n > 0 {
		last := (*list)[n-1]
		*list = (*list)[:n-1]
		return last
	}
	return new(T)
}
