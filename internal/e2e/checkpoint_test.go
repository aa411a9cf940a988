package e2e

import (
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/sender/checkpoint"
	"github.com/tensorferry/tensorferry/tensor"
)

// writeCheckpoint fills the folder "model", and returns its files and its hash.
func (h *host) writeCheckpoint() (files map[string][]byte, hash string) {
	files = map[string][]byte{
		"a.safetensors":     oddFile(mib),
		"config.json":       []byte("{}"),
		"vae/b.safetensors": oddFile(1),
	}
	require.NoError(h.t, os.MkdirAll(h.path("model/vae"), 0o700))
	listing := ""
	for _, name := range []string{"a.safetensors", "config.json", "vae/b.safetensors"} {
		h.write("model/"+name, files[name])
		listing += sha(files[name]) + "  " + name + "\n"
	}
	return files, sha([]byte(listing))
}

func TestACheckpointComesBackByteForByte(t *testing.T) {
	onEveryPath(t, func(t *testing.T, a, b *worker) {
		if a.status().Pool != nil {
			connectPeers(a, b)
		}
		files, want := a.host.writeCheckpoint()
		hash, leftOut, err := a.dial("owner").PutCheckpoint(soon(t), a.host.path("model"))
		require.NoError(t, err)
		require.Equal(t, want, hash)
		require.Empty(t, leftOut)

		w, err := b.dial("runner").Weights(soon(t), hash)
		require.NoError(t, err)
		require.Equal(t, []string{"a.safetensors", "vae/b.safetensors", "config.json"}, w.Files())
		require.Len(t, w.Tensors(), 8)
		require.Equal(t, "vae/big", w.At(w.Len()-1).Name)
		_, err = w.WriteTo(io.Discard)
		require.ErrorIs(t, err, client.ErrInvalid)
		_, err = w.Open("absent")
		require.ErrorIs(t, err, client.ErrNotFound)
		require.NoError(t, w.Close())

		get := "get --worker " + b.name + " --cache " + hash + " -o"
		require.NoError(t, os.Mkdir(b.host.path("empty"), 0o700))
		for _, folder := range []string{"new", "empty", "slash/"} {
			b.host.run(get, folder)
			for name, content := range files {
				require.True(t, slices.Equal(content, b.host.read(folder+"/"+name)), name)
			}
		}
		before := list(t, b.host.folder)
		for _, taken := range []string{"new", "new/config.json", "-"} {
			b.host.start(get, taken).exits(1).complains("a checkpoint", "folder")
		}
		require.Equal(t, before, list(t, b.host.folder))
		a.host.run("drop a/sha256/" + hash)
		if b.host != a.host {
			b.host.run("drop b/sha256/" + hash)
		}
	})
}

func TestACheckpointsHashTakesOnlyItsOwnFiles(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("client")
	h.writeCheckpoint()
	folder, err := checkpoint.Open(soon(t), h.path("model"))
	require.NoError(t, err)
	defer folder.Close()
	const last = 8 // the small file
	for what, change := range map[string]struct {
		old, new string
		tensor   func(*tensor.Tensor)
	}{
		"a small file":   {tensor: func(x *tensor.Tensor) { x.Data = []byte("[]") }},
		"its dtype":      {tensor: func(x *tensor.Tensor) { x.DType = tensor.I8 }},
		"its name":       {"config.json", "other.json", func(x *tensor.Tensor) { x.Name = "file:other.json" }},
		"its size":       {old: "json\x002", new: "json\x00-2"},
		"a shard's name": {old: "a.safetensors", new: "b.safetensors"},
		"the order":      {old: "a.safetensors", new: "z.safetensors"},
		"a header":       {old: `"z"`, new: `"y"`},
		"a field fewer":  {old: "json\x002", new: "json"},
	} {
		m := folder.Message
		m.Tensors = slices.Clone(m.Tensors)
		m.Metadata = map[string]string{"header": strings.Replace(m.Metadata["header"], change.old, change.new, 1)}
		if change.tensor != nil {
			change.tensor(&m.Tensors[last])
		}
		require.ErrorIs(t, c.Send(soon(t), m), client.ErrInvalid, what)
	}
	h.start("put model --worker a --to a/inbox").exits(1).complains("only --cache")
	awaitEmpty(a)
	send(t, c, folder.Message)
}
