package launch

import (
	"os"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/proc/notify"
)

// Apart returns the environment for a child that has a runtime directory of its
// own and none of the host's settings. Those would change what a benchmark
// measures, or join its workers to the host's pool.
func Apart(dir string) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == notify.Variable || strings.HasPrefix(name, "TENSORFERRY_") && name != "TENSORFERRY_SPIN"
	})
	return append(env, "TENSORFERRY_DIR="+dir)
}
