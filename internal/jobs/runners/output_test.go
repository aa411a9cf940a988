package runners

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestASecretIsHiddenWhereverALongLineBreaks(t *testing.T) {
	for _, secret := range []string{"QWXYZQWZYXQZWXYQ", "QWXYZ"} {
		for before := wire.MaxReason - 32; before < wire.MaxReason+4; before++ {
			var logged bytes.Buffer
			o := &output{log: slog.New(slog.NewJSONHandler(&logged, nil)), filter: new(redact.Filter)}
			o.filter.Add([]wire.Secret{{Value: secret}})
			for _, b := range []byte(strings.Repeat("~", before) + secret + "~~\n") {
				_, _ = o.Write([]byte{b})
			}
			text := strings.ReplaceAll(logged.String(), `Z","level"`, "")
			require.False(t, strings.ContainsAny(text, "QWXYZ"), before)
			require.Equal(t, before+2, strings.Count(text, "~"))
		}
	}
}
