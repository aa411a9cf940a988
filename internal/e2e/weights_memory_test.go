package e2e

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// hugeFile returns a file whose tensors overlap in memory, and its CRC-32.
func hugeFile(t *testing.T, tensors, size int) (*tensor.File, uint32) {
	var entries []string
	for i := range tensors {
		entries = append(entries, fmt.Sprintf(`"t%d":{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, i, size, i*size, (i+1)*size))
	}
	file, err := tensor.ParseHeader("{" + strings.Join(entries, ",") + "}")
	require.NoError(t, err)
	sum := crc32.ChecksumIEEE(tensor.Preamble(file.Header))
	for i := range file.Tensors {
		file.Tensors[i].Data = pattern(i, "t", size)
		sum = crc32.Update(sum, crc32.IEEETable, file.Tensors[i].Data)
	}
	return file, sum
}

func TestFourRunnersOnTwoWorkersShareOneGiB(t *testing.T) {
	const size = 1 << 30
	flags := strings.Fields("--arena 1100MiB --segment 8MiB --cache 1100MiB")
	p := newPool(newHost(t), anyPort, "")
	h := p.another()
	a, b, c := p.join("a", flags...), h.member("b", p.token(""), flags...), h.member("c", p.token(""), flags...)
	connectPeers(a, b, c)
	file, sum := hugeFile(t, 128, size/128)
	hash, err := a.dial("publisher").PutWeights(soon(t), file)
	require.NoError(t, err)

	// Both workers are looking before either learns of a holder.
	a.pause()
	runners := []*process{b.weightsReader("b0", hash), b.weightsReader("b1", hash), c.weightsReader("c0", hash), c.weightsReader("c1", hash)}
	for _, w := range []*worker{b, c} {
		w.await("has two runners waiting", func(s *client.Status) bool {
			return len(s.Cache.Downloads) == 1 && len(s.Cache.Downloads[0].Runners) == 2
		})
	}
	a.resume()
	for _, w := range []*worker{b, c} {
		w.await("shows progress", func(s *client.Status) bool {
			return slices.ContainsFunc(s.Cache.Downloads, func(d client.DownloadStatus) bool { return d.DoneBytes > mib && d.TotalBytes > size })
		})
	}
	var shared, total int64
	for _, r := range runners {
		r.stdout.await(t, "\n")
		require.Equal(t, fmt.Sprintln("sum:", sum), r.stdout.String())
		require.Greater(t, memoryOf(r, "Rss"), int64(size), "it has read every page")
	}
	for _, one := range append(runners, b.process, c.process) {
		shared, total = shared+memoryOf(one, "Pss_Shmem"), total+memoryOf(one, "Pss")
	}
	t.Logf("the six processes take %d MiB, of which %d MiB is shared memory", total/mib, shared/mib)
	require.InDelta(t, size, shared, 64*mib)
	if !raceEnabled() {
		require.Less(t, total, int64(size+size/4))
	}
	require.EqualValues(t, size, b.status().BytesPulled+c.status().BytesPulled)
	b.awaitEvents("weights.progress")
}
