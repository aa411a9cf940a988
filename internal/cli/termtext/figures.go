package termtext

import (
	"fmt"
	"strconv"
)

// Age prints seconds in two units at most, such as "0.3s", "4m05s" or "2d03h".
func Age(seconds float64) string {
	switch s := int64(seconds); {
	case seconds < 9.95:
		return fmt.Sprintf("%.1fs", max(seconds, 0))
	case s < 60:
		return fmt.Sprintf("%ds", max(s, 10))
	case s < 3600:
		return fmt.Sprintf("%dm%02ds", s/60, s%60)
	case s < 86400:
		return fmt.Sprintf("%dh%02dm", s/3600, s/60%60)
	default:
		return fmt.Sprintf("%dd%02dh", s/86400, s/3600%24)
	}
}

// Speed prints bytes a second in decimal units, as links are rated.
func Speed(bytes float64) string {
	number, prefix := scale(bytes)
	return number + " " + prefix + "B/s"
}

// Rate prints a count a second, such as "12.3k".
func Rate(count float64) string {
	number, prefix := scale(count)
	return number + prefix
}

// scale rounds to three digits at most.
func scale(value float64) (number, prefix string) {
	for _, next := range []string{"k", "M", "G", "T"} {
		if value >= 999.5 {
			value, prefix = value/1000, next
		}
	}
	decimals := 1
	if value == 0 || value >= 99.95 {
		decimals = 0
	}
	return strconv.FormatFloat(value, 'f', decimals, 64), prefix
}

// Count prints a number and its noun.
func Count[N int | uint64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}
