package state

import "fmt"

// FormatVersion is that of the stored log and snapshots. Raise it when a release stores something that
// the one before would drop or misread. OldestFormat is the oldest that this release opens.
const (
	FormatVersion = 2
	OldestFormat  = 1
)

// CheckFormat refuses a format that this release does not read.
func CheckFormat(version int) error {
	if version < OldestFormat || version > FormatVersion {
		return fmt.Errorf("the pool's state has format version %d, and this tensorferry reads versions %d to %d",
			version, OldestFormat, FormatVersion)
	}
	return nil
}

// FormatRaised marks the place in the log from which events have a newer format. A coordinator
// that is too old for that format cannot read past it, and so can neither serve nor write.
type FormatRaised struct{ Version int }

func (e FormatRaised) apply(s *State) { s.Format = e.Version }
