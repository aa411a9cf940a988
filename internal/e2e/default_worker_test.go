package e2e

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestDialWithNoNameStartsTheDefaultWorker(t *testing.T) {
	h := newSerialHost(t)
	t.Setenv("XDG_CONFIG_HOME", h.folder)
	t.Setenv("TENSORFERRY_BIN", h.path("missing"))
	dialer := client.Dialer{Dir: h.dir}

	t.Setenv("TENSORFERRY_WORKER", "a")
	_, err := dialer.Dial(soon(t), "")
	require.ErrorContains(t, err, `no worker "a"`)
	t.Setenv("TENSORFERRY_WORKER", "")
	_, err = dialer.Dial(soon(t), "")
	require.ErrorIs(t, err, client.ErrUnreachable)
	require.ErrorContains(t, err, h.path("missing"))

	dialer.Program = h.binary
	require.NoError(t, os.Mkdir(h.path("tensorferry"), 0o700))
	h.write("tensorferry/default.yaml", []byte("arena: lots"))
	_, err = dialer.Dial(soon(t), "")
	require.ErrorIs(t, err, client.ErrUnavailable)
	require.ErrorContains(t, err, `"lots"`)

	h.write("tensorferry/default.yaml", []byte("arena: 8MiB"))
	c, err := dialer.Dial(soon(t), "")
	require.NoError(t, err)
	defer h.run("stop")
	defer func() { _ = c.Close() }()
	tensors := []tensor.Tensor{{Name: "x", DType: tensor.U8, Shape: []int64{1}, Data: []byte{7}}}
	require.NoError(t, c.Send(soon(t), client.Message{To: []string{"inbox"}, Key: "key", Tensors: tensors}))
	p, err := c.Fetch(soon(t), "key")
	require.NoError(t, err)
	defer func() { require.NoError(t, p.Close()) }()
	x, _ := p.Tensor("x")
	require.Equal(t, []byte{7}, x.Data)
	require.NoError(t, c.Drop(soon(t), "key"))
	purged, err := c.Purge(soon(t), "inbox")
	require.NoError(t, err)
	require.Equal(t, 1, purged)
}
