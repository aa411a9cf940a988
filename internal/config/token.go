package config

import (
	"errors"
	"fmt"

	"github.com/tensorferry/tensorferry/internal/config/yamlfile"
)

// Token returns the token that the settings give, if any.
func (c Config) Token() (string, error) {
	if c.Join != "" || c.JoinFile == "" {
		return c.Join, nil
	}
	data, err := yamlfile.Read(c.JoinFile)
	if err != nil {
		return "", fmt.Errorf("the token's file: %w", errors.Unwrap(err)) // its name could be a token, given by mistake
	}
	return yamlfile.Text(data), nil
}
