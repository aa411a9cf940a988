package api

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOpenAPIIsRecorded(t *testing.T) {
	const path = "../../../api/openapi.json"
	description, err := Description()
	require.NoError(t, err)
	description = append(description, '\n')
	if os.Getenv("UPDATE_RECORDS") != "" {
		require.NoError(t, os.WriteFile(path, description, 0o644))
	}
	recorded, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, string(recorded), string(description), "if that is meant, run `make api` and commit the result")
}
