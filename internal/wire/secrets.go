package wire

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"unicode/utf8"
)

// Limits on the secrets of one job.
const (
	MaxSecrets     = 64
	MaxSecretBytes = 16 << 10 // of all their values
)

// Secret is a value that only a job's runner may see. Formatting it, or encoding it as JSON, gives only its name.
type Secret struct {
	Name  string `json:"name"`
	Value string `json:"-"`
}

// Format prints the secret's name, whatever the verb.
func (s Secret) Format(to fmt.State, _ rune) { _, _ = io.WriteString(to, s.Name+"=***") }

// SecretsOf lists named values in the order of their names.
func SecretsOf(values map[string]string) (secrets []Secret) {
	for _, name := range slices.Sorted(maps.Keys(values)) {
		secrets = append(secrets, Secret{name, values[name]})
	}
	return secrets
}

// CheckSecrets refuses secrets that are malformed or past a limit. Its errors never have a value.
func CheckSecrets(secrets []Secret) error {
	if len(secrets) > MaxSecrets {
		return Errorf(TooLarge, "%d secrets are above the limit of %d", len(secrets), MaxSecrets)
	}
	size := 0
	for i, s := range secrets {
		sameName := func(other Secret) bool { return other.Name == s.Name }
		switch {
		case CheckName("secret", s.Name) != nil:
			return Errorf(Invalid, "a secret's name must be one line of 1 to %d bytes", MaxName)
		case slices.ContainsFunc(secrets[:i], sameName):
			return Errorf(Invalid, "secret %q is given twice", s.Name)
		case !utf8.ValidString(s.Value):
			return Errorf(Invalid, "secret %q is not UTF-8; encode it as text", s.Name)
		}
		size += len(s.Value)
	}
	if size > MaxSecretBytes {
		return Errorf(TooLarge, "a job's secrets take %d bytes, above the limit of %d", size, MaxSecretBytes)
	}
	return nil
}
