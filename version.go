// Package tensorferry has the version of this module. Programs talk to a worker
// with [github.com/tensorferry/tensorferry/client], or embed one with
// [github.com/tensorferry/tensorferry/worker].
package tensorferry

import (
	_ "embed"
	"regexp"
)

// Python's build cannot read above its own folder, so the version is kept there.
//
//go:embed python/src/tensorferry/_version.py
var versionFile string

// Version returns the release, such as "0.1.0", which the Python package shares.
func Version() string {
	return regexp.MustCompile(`(?m)^__version__ = "(.+)"`).FindStringSubmatch(versionFile)[1]
}
