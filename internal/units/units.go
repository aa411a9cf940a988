// Package units reads and prints sizes in bytes, and reads durations.
package units

import (
	"fmt"
	"regexp"
	"strings"
	"time"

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
	unit := "b"
	if match[2] != "" {
		unit = match[2] + "ib" // to the library, MB is a power of 1000
	}
	size, err := humanize.ParseBigBytes(match[1] + unit)
	if err != nil || !size.IsInt64() {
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

var splitNumber = regexp.MustCompile(`[\d.] [\d.]`)

// ParseDuration reads a duration that is not negative, such as "30s", "500 ms" or
// "1m 30s", in any letter case. Only zero needs no unit.
func ParseDuration(text string) (time.Duration, error) {
	words := strings.Fields(strings.ToLower(text))
	duration, err := time.ParseDuration(strings.Join(words, ""))
	if err != nil || duration < 0 || splitNumber.MatchString(strings.Join(words, " ")) {
		return 0, fmt.Errorf("%.80q is not a duration such as 30s, 500ms or 2m", text)
	}
	return duration, nil
}
