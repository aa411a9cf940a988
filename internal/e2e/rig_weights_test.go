package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func sha(file []byte) string { return fmt.Sprintf("%x", sha256.Sum256(file)) }

// putWeights publishes a file, and returns its hash.
func (w *worker) putWeights(file []byte) string {
	w.t.Helper()
	w.host.write("weights", file)
	require.Equal(w.t, sha(file)+"\n", w.host.run("put weights --cache --worker "+w.name))
	return sha(file)
}

// holdWeights asks for a numbered file, and releases it with the test.
func holdWeights(t *testing.T, c *client.Client, hash string, number int) *client.Pass {
	t.Helper()
	w, err := c.Weights(soon(t), hash)
	require.NoError(t, err)
	return expect(t, number, w.Pass, nil)
}

func (w *worker) awaitDownload(state, from string) {
	w.t.Helper()
	w.await("has a download that is "+state, func(s *client.Status) bool {
		return len(s.Cache.Downloads) == 1 && s.Cache.Downloads[0].State == state && s.Cache.Downloads[0].From == from
	})
}

// connectPeers waits until the workers know of each other, and links them.
func connectPeers(workers ...*worker) {
	for _, w := range workers {
		w.await("knows the pool", func(s *client.Status) bool { return len(s.Pool.Members) == len(workers) })
		_, err := w.observer.Weights(soon(w.t), sha(nil))
		require.EqualError(w.t, err, "no worker has weights "+sha(nil))
	}
}

// corrupt flips a bit in the worker's arena, where it has the given bytes.
func (w *worker) corrupt(at []byte) {
	w.t.Helper()
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", w.pid()))
	for _, link := range links {
		if target, _ := os.Readlink(link); !strings.Contains(target, "memfd:tensorferry:") {
			continue
		}
		content, err := os.ReadFile(link)
		require.NoError(w.t, err)
		if i := bytes.LastIndex(content, at); i >= 0 {
			segment, err := os.OpenFile(link, os.O_RDWR, 0)
			require.NoError(w.t, err)
			_, err = segment.WriteAt([]byte{at[len(at)-1] ^ 1}, int64(i+len(at)-1))
			require.NoError(w.t, err)
			require.NoError(w.t, segment.Close())
			return
		}
	}
	w.t.Fatal("the arena does not have the bytes")
}

// weightsReaderVariable makes the test program a runner that reads the weights "WORKER
// HASH", prints the file's CRC-32, and holds them until its input ends.
const weightsReaderVariable = "TENSORFERRY_TEST_WEIGHTS_READER"

func init() {
	worker, hash, ok := strings.Cut(os.Getenv(weightsReaderVariable), " ")
	if !ok {
		return
	}
	if err := readWeights(worker, hash); err != nil {
		fmt.Println("failed:", err)
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func readWeights(worker, hash string) error {
	c, err := client.Dialer{Name: "weightsReader"}.Dial(context.Background(), worker)
	if err != nil {
		return err
	}
	w, err := c.Weights(context.Background(), hash)
	if err != nil {
		return err
	}
	sum := crc32.NewIEEE()
	_, err = w.WriteTo(sum)
	if err == nil {
		fmt.Println("sum:", sum.Sum32())
	}
	return err
}

func (w *worker) weightsReader(name, hash string) *process {
	self, err := os.Executable()
	require.NoError(w.t, err)
	cmd := w.host.program(self)
	cmd.Env = append(cmd.Env, weightsReaderVariable+"="+w.name+" "+hash, "TENSORFERRY_RUNNER="+name)
	_, err = cmd.StdinPipe()
	require.NoError(w.t, err)
	return launch(w.t, cmd)
}

// memoryOf returns a figure of /proc/PID/smaps_rollup, in bytes.
func memoryOf(p *process, figure string) (bytes int64) {
	p.t.Helper()
	rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.pid()))
	require.NoError(p.t, err)
	_, rest, _ := strings.Cut(string(rollup), "\n"+figure+":")
	_, err = fmt.Sscan(rest, &bytes)
	require.NoError(p.t, err)
	return bytes * kib
}
