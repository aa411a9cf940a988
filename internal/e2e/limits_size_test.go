package e2e

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// These tests spell the limits out, as docs/reference/limits.md does.

func withMetadata(m client.Message, size int) client.Message {
	m.Metadata = map[string]string{"m": strings.Repeat("x", size)}
	return m
}

func TestAPassAtEachLimitArrivesAndOnePastItIsRefused(t *testing.T) {
	h := cappedHost(t)
	a, b := h.worker("a", "--arena", "32MiB"), h.worker("b")
	writer, reader := a.dial("writer"), b.dial("reader")
	one := func(name string, rank int) client.Message {
		return client.Message{To: []string{"b/x"}, Tensors: []tensor.Tensor{{Name: name, DType: tensor.U8, Shape: slices.Repeat([]int64{1}, rank), Data: []byte{1}}}}
	}
	for _, c := range []struct {
		limit   int
		refusal string
		pass    func(n int) client.Message
	}{
		{262_144, "262145 tensors is above the limit of 262144", func(n int) client.Message { return message("b/x", 1, slices.Repeat([]int{8}, n)...) }},
		{64, "rank 65 is above the limit of 64", func(n int) client.Message { return one("t", n) }},
		{4096, "the limit is 4096", func(n int) client.Message { return one(strings.Repeat("n", n), 1) }},
		{32*mib - 8, "above the limit of 33554432", func(n int) client.Message { return withMetadata(toChannel("b/x"), n) }},
	} {
		sent := c.pass(c.limit)
		send(t, writer, sent)
		p, err := reader.Recv(soon(t), "x")
		require.NoError(t, err)
		require.True(t, p.Metadata()["m"] == sent.Metadata["m"] && slices.EqualFunc(p.Tensors(), sent.Tensors, func(a, b tensor.Tensor) bool {
			return a.Name == b.Name && slices.Equal(a.Shape, b.Shape) && bytes.Equal(a.Data, b.Data)
		}), c.refusal)
		require.NoError(t, p.Close())

		past := c.pass(c.limit + 1)
		require.ErrorContains(t, writer.Send(soon(t), past), c.refusal)
		// The worker does not rely on its clients for that.
		unchecked := wire.Pass{To: past.To}
		unchecked.Metadata, _ = wire.EncodeMetadata(past.Metadata)
		for _, t := range past.Tensors {
			unchecked.Table.AddName(t.Name)
			unchecked.Table.AddSpec(t.DType, t.Shape, 0)
		}
		require.ErrorContains(t, askFor[*wire.Progress](a.greeted(), &wire.Send{ID: 1, Passes: []wire.Pass{unchecked}}).Error, c.refusal)
	}
	longest := strings.Repeat("c", 255)
	send(t, writer, message("b/"+longest, 2, 8))
	consume(t, reader, longest, 2)
	require.ErrorContains(t, askFor[*wire.Reply](a.greeted(), &wire.Recv{ID: 1, Channel: longest + "c"}).Error, "255")
	require.ErrorContains(t, writer.Send(soon(t), slices.Repeat([]client.Message{toChannel("b/x")}, 65_537)...), "65537 passes; it must have from 1 to 65536")
	awaitEmpty(a, b)
	a.stillServes()
}

func TestFramesPastTheLimitsCostOnlyTheirConnection(t *testing.T) {
	a := cappedHost(t).worker("a", errorsOnly...)
	write := func(b *bare, parts ...[]byte) *bare {
		_, _ = b.socket.Write(slices.Concat(parts...)) // it may be refused before the end
		return b
	}
	for _, size := range []int{64*mib + 1, 1<<32 - 1} {
		require.ErrorContains(t, askFor[*wire.Bye](write(a.greeted(), frameHeader(size))).Error, "above the limits of 67108864")
	}
	refusedBy(t, askFor[*wire.Bye](write(a.connect(), frameHeader(64*mib), make([]byte, 64*kib))).Error, "limit of 64 KiB for a greeting")

	// An Inspect of the largest size, whose unknown last field nests all the way down.
	deep := slices.Concat([]byte{0x93, 11, 1}, bytes.Repeat([]byte{0x91}, 64*mib-4), []byte{0xC0})
	require.NoError(t, askFor[*wire.Reply](write(a.greeted(), frameHeader(len(deep)), deep)).Error.Err())
	// A Send that claims 4 billion passes.
	require.ErrorContains(t, askFor[*wire.Bye](write(a.greeted(), frameHeader(8), []byte{0x93, 12, 1, 0xDD, 0xFF, 0xFF, 0xFF, 0xFF})).Error, "limit of 65536")
	a.stillServes()
}

func TestGraphsAtTheLimitsAreDeployedAndThosePastThemRefused(t *testing.T) {
	a := cappedHost(t).worker("a")
	c := a.dial("deployer")
	nested := func(depth int, open, shut string) []byte {
		walk := "{node: n, inputs: [x], outputs: {x: client}}"
		for i := range depth {
			walk = strings.ReplaceAll(open, "#", fmt.Sprint(i)) + walk + shut
		}
		return fmt.Appendf(nil, "name: g\ninputs: [x]\nwalks: {only: [%s]}\nplacement: [{nodes: [n], workers: [a]}]\n", walk)
	}
	for _, limit := range []struct {
		most    int
		refusal string
		file    func(n int) []byte
	}{
		{4096, "more than 4096 nodes", func(n int) []byte { return chainGraph("g", n) }},
		{8, "loops nest more than 8 deep", func(n int) []byte { return nested(n, "{loop: l#, max: 2, body: [", "]}") }},
		{64, "sections nest more than 64 deep", func(n int) []byte { return nested(n-1, "{sequence: [", "]}") }},
		{mib, "larger than 1 MiB", func(n int) []byte { return append(chainGraph("g", 1), bytes.Repeat([]byte{'\n'}, n)...)[:n] }},
	} {
		require.NoError(t, c.Deploy(soon(t), limit.file(limit.most)), limit.refusal)
		require.NoError(t, c.Undeploy(soon(t), "g"))
		require.ErrorContains(t, c.Deploy(soon(t), limit.file(limit.most+1)), limit.refusal)
	}
	aliases := []byte("a0: &a0 [x, x]\n")
	for i := range 64 {
		aliases = fmt.Appendf(aliases, "a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	require.ErrorContains(t, c.Deploy(soon(t), aliases), "16 MiB")
	require.ErrorContains(t, c.Deploy(soon(t), bytes.Repeat([]byte{'['}, mib)), "max depth of 10000")

	for i := range 256 {
		require.NoError(t, c.Deploy(soon(t), chainGraph(fmt.Sprint("g", i), 1)))
	}
	refusedBy(t, c.Deploy(soon(t), chainGraph("more", 1)), "has 256 graphs, which is the limit")
	a.stillServes()
}

func TestLabelsAreLimited(t *testing.T) {
	h := cappedHost(t)
	var labels, flags []string
	for i := range 257 {
		labels = append(labels, fmt.Sprint("l", i))
		flags = append(flags, fmt.Sprint("--label=l", i))
	}
	const refusal = "257 labels are above the limit of 256"
	h.startWorker("a", flags...).exits(2).complains(refusal)
	a := h.worker("a", flags[:256]...)
	h.wrapper = nil
	a.jobRunner("work 1")
	c := a.dial("submitter")
	complete(t, c, work(1, "", labels[:256]...))
	_, err := c.SubmitJob(soon(t), work(2, "", labels...))
	refusedBy(t, err, refusal)
	a.stillServes()
}
