package wire

import (
	"cmp"
	"fmt"

	"github.com/tensorferry/tensorferry"
	"github.com/tensorferry/tensorferry/internal/buildinfo"
)

// Build is what a worker or a coordinator says of itself when it greets another.
type Build struct {
	Software   string // only for people to read; empty if it does not say
	Version    int    // the protocol that it speaks
	MinVersion int    // the oldest that it accepts; zero if it does not say
}

// linkedBuild is empty, unless a test has linked a program that stands for another
// release. It then has the fields of a Build, separated by spaces.
var linkedBuild string

// ThisBuild describes this program.
var ThisBuild = func() Build {
	r := Build{tensorferry.Version(), Version, MinVersion}
	if commit := buildinfo.Commit(); commit != "" {
		r.Software += "+" + commit
	}
	_, _ = fmt.Sscan(linkedBuild, &r.Software, &r.Version, &r.MinVersion)
	return r
}()

func (r Build) String() string {
	software := cmp.Or(Clip(r.Software, MaxName), "of an unknown version")
	if r.MinVersion == 0 || r.MinVersion == r.Version {
		return fmt.Sprintf("tensorferry %s (protocol version %d)", software, r.Version)
	}
	return fmt.Sprintf("tensorferry %s (protocol versions %d to %d)", software, r.MinVersion, r.Version)
}

// BuildError says that two processes cannot work together. It matches Invalid.
type BuildError struct {
	Self, Other  string // who they are
	Ours, Theirs Build
}

func (e BuildError) Error() string {
	older := e.Other
	if e.Ours.Version < e.Theirs.Version {
		older = e.Self
	}
	return fmt.Sprintf("%s runs %v, and %s runs %v, which cannot work together; upgrade %s",
		e.Other, e.Theirs, e.Self, e.Ours, older)
}

// Unwrap returns Invalid.
func (BuildError) Unwrap() error { return Invalid }

// CheckBuild refuses another process if either side is older than the other accepts. Both
// sides thus come to the same answer, before either has done anything for the other.
func CheckBuild(self, other string, theirs Build) error {
	if theirs.Version < ThisBuild.MinVersion || ThisBuild.Version < theirs.MinVersion {
		return BuildError{self, other, ThisBuild, theirs}
	}
	return nil
}
