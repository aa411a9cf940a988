// Package units reads and prints sizes in bytes, and reads durations.
package units

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"github.com/dustin/go-humanize"
)

var sizePattern = regexp.MustCompile(`(?i)^(\d{1,40}(?:\.\d{1,40})?|\.\d{1,40}) ?(?:([kmgt]) ?i? ?)?b?$`)

// ParseSize reads a size such as "64MiB", "1.5G", "512m" or "4096". Every unit
// is a power of 1024, and neither letter case nor spacing matters.
func ParseSize(text string) (int64, error) {
	match := sizePattern.FindStringSubmatch(strings.Join(strings.Fields(text), " "))
	if match == nil || match[2] == "" && strings.Contains(match[1], ".") {
		return 0, fmt.Errorf("%.80q is not a size such as 64MiB, 1.5G, 512m or a number of bytes", text)
	}
	number, _ := new(big.Rat).SetString(match[1])
	size := number.Num()
	if match[2] != "" {
		size.Lsh(size, 10*uint(1+strings.Index("kmgt", strings.ToLower(match[2]))))
	}
	if size.Quo(size, number.Denom()); !size.IsInt64() {
		return 0, fmt.Errorf("the size %.80q is too large", text)
	}
	return size.Int64(), nil
}

// Size prints a size for people, such as "64 MiB".
func Size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

// FlagSize prints a size as a flag's default, such as "64MiB", and zero as nothing.
func FlagSize(bytes int64) string {
	if bytes == 0 {
		return ""
	}
	return strings.NewReplacer(".0 ", "", " ", "").Replace(Size(bytes))
}
