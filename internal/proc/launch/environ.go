// Package launch gives the environments of child processes.
package launch

import (
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// Environ is proc.Environ.
func Environ(dir *rundir.Dir) []string { return proc.Environ(dir.Path()) }
