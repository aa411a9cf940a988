package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"time"
)

const (
	// maxContenders is how many processes may each take a step at once without using up the headroom.
	maxContenders = 32
	minStep       = 2 << 20 // a huge page, and so a multiple of any page size
	// Two processes that took each other's headroom try again, at different times.
	maxTries = 4
	maxPause = 100 * time.Millisecond
)

// errOvertaken marks an ErrNoMemory that came after the headroom had been enough.
var errOvertaken = errors.New("another process took memory meanwhile")

// fill commits size bytes in steps, each a small share of the headroom, and checks before each that the
// rest still fits. Other processes see the same headroom, and no lock would bind them all.
func fill(root fs.FS, size int64, commit func(offset, size int64) error) error {
	for done := int64(0); done < size; {
		bound := tightestLimit(root)
		err := bound.admit(size - done)
		if err != nil && done > 0 {
			return fmt.Errorf("%w (%w)", err, errOvertaken)
		}
		if err != nil {
			return err
		}
		step := min(max(bound.left/maxContenders/minStep, 1)*minStep, size-done)
		if err := commit(done, step); err != nil {
			return err
		}
		done += step
	}
	return nil
}
