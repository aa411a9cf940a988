// Package tensorferry has the version of this module. Programs talk to a worker
// with [github.com/tensorferry/tensorferry/client], or embed one with
// [github.com/tensorferry/tensorferry/worker].
package tensorferry

import (
	_ "embed"
	"regexp"
)

// The version is kept in the Python package, which needs it at run time.
//
//go:embed python/src/tensorferry/_version.py
var versionFile string

// Version returns the release, such as "0.1.0", which the Python package shares.
func Version() string {
	return regexp.MustCompile(`(?m)^__version__ = "(.+)"`).FindStringSubmatch(versionFile)[1]
}
