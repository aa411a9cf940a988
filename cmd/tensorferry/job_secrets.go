package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// secretFlags say where a job's secrets are. No flag takes a value itself, since others can read a command line.
type secretFlags struct{ variables, files []string }

func (s *secretFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&s.variables, "secret", nil,
		"give the runner the environment variable `NAME` as a secret; may be repeated")
	cmd.Flags().StringArrayVar(&s.files, "secret-file", nil,
		"give the runner a file's text as a secret, as `NAME=PATH`; may be repeated")
}

// read returns the secrets. Its errors do not repeat what follows a name, in case that is the value.
func (s *secretFlags) read() (map[string]string, error) {
	var secrets []wire.Secret
	for _, name := range s.variables {
		if strings.Contains(name, "=") {
			return nil, errors.New("--secret takes the name of an environment variable, and never a value, " +
				"since others can read a command line")
		}
		value, set := os.LookupEnv(name)
		if !set {
			return nil, fmt.Errorf("--secret: the environment has no variable %.80q", name)
		}
		secrets = append(secrets, wire.Secret{Name: name, Value: value})
	}
	for _, flag := range s.files {
		name, path, found := strings.Cut(flag, "=")
		if !found {
			return nil, errors.New("--secret-file takes NAME=PATH")
		}
		value, err := readSecret(path)
		if failure, ok := errors.AsType[*os.PathError](err); ok {
			err = failure.Err
		}
		if err != nil {
			return nil, fmt.Errorf("cannot read the file of secret %.80q: %w", name, err)
		}
		secrets = append(secrets, wire.Secret{Name: name, Value: value})
	}
	values := make(map[string]string)
	for _, secret := range secrets {
		values[secret.Name] = secret.Value
	}
	return values, wire.CheckSecrets(secrets)
}

// readSecret returns a file's text without its last line break.
func readSecret(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, wire.MaxSecretBytes+1))
	if len(text) > wire.MaxSecretBytes {
		return "", fmt.Errorf("it is above the limit of %d bytes", wire.MaxSecretBytes)
	}
	return strings.TrimSuffix(string(text), "\n"), err
}
