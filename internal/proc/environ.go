package proc

import (
	"os"
	"slices"
	"strings"
)

const (
	// TokenVariable is how a worker gets its pool's token.
	TokenVariable = "TENSORFERRY_JOIN"
	// APITokenVariable is how a command gets a token for the pool's API.
	APITokenVariable = "TENSORFERRY_TOKEN"
)

// Environ returns the environment for a child that uses a runtime directory. The
// child must not speak to systemd for this process, nor inherit a token.
func Environ(dir string) []string {
	return environ(dir, func(name string) bool { return name == TokenVariable || name == APITokenVariable })
}

// IsolatedEnviron is Environ without any of the host's settings. Those would change
// what a benchmark measures, or join its workers to the host's pool.
func IsolatedEnviron(dir string) []string {
	return environ(dir, func(name string) bool {
		return strings.HasPrefix(name, "TENSORFERRY_") && name != "TENSORFERRY_SPIN" || strings.HasPrefix(name, "OTEL_")
	})
}

func environ(dir string, omit func(name string) bool) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == notifyVariable || omit(name)
	})
	return append(env, "TENSORFERRY_DIR="+dir)
}
