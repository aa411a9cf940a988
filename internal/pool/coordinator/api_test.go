package coordinator

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

func TestTheTokensOfTheFirstReleaseAreForWorkers(t *testing.T) {
	t.Parallel()
	config := Config{Listen: "127.0.0.1:0", State: unpack(t, "state-v1.tar.gz"), Log: quiet}
	c, err := Start(t.Context(), config)
	require.NoError(t, err)
	defer c.Close()
	grants, err := api.Local(config.State).Tokens(t.Context())
	require.NoError(t, err)
	require.NotEmpty(t, grants)
	for _, grant := range grants {
		require.Equal(t, state.RoleWorker, grant.Role)
	}
}
