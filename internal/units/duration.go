package units

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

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
