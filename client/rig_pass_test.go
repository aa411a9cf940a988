//go:build cgo

package client_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// noise is what all test tensors are cut from. Nobody may change it.
var noise = sync.OnceValue(func() []byte {
	noise := make([]byte, 10*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise[:mib+1])
	for filled := mib + 1; filled < len(noise); filled *= 2 {
		copy(noise[filled:], noise[:filled])
	}
	return noise
})

// pattern returns the bytes of one tensor of the numbered pass, up to 9 MiB.
func pattern(number int, name string, size int) []byte {
	start := number * 7919
	for _, c := range []byte(name) {
		start = (start*131 + int(c)) % mib
	}
	return noise()[start:][:size:size]
}

// message returns a pass with tensors t0, t1, ... of the given sizes, whose
// bytes follow from its number. Spaces separate the addresses of to.
func message(to string, number int, sizes ...int) client.Message {
	m := client.Message{To: strings.Fields(to), Metadata: map[string]string{"number": strconv.Itoa(number)}}
	for i, size := range sizes {
		name := "t" + strconv.Itoa(i)
		m.Tensors = append(m.Tensors, tensor.Tensor{Name: name, DType: tensor.U8, Shape: []int64{int64(size)}, Data: pattern(number, name, size)})
	}
	return m
}

func keyed(key string, number int, sizes ...int) client.Message {
	m := message("", number, sizes...)
	m.Key = key
	return m
}

func numberOf(p *client.Pass) int {
	number, _ := strconv.Atoi(p.Metadata()["number"])
	return number
}

// verify compares the tensors of a pass, but for those released, with what
// message made.
func verify(p *client.Pass) error {
	number := numberOf(p)
	for _, t := range p.Tensors() {
		if t.Data != nil && !bytes.Equal(t.Data, pattern(number, t.Name, int(t.Shape[0]))) {
			return fmt.Errorf("tensor %s of pass %d has the wrong bytes, starting % x", t.Name, number, t.Data[:min(len(t.Data), 8)])
		}
	}
	return nil
}

func send(t *testing.T, c *client.Client, messages ...client.Message) {
	t.Helper()
	require.NoError(t, c.Send(soon(t), messages...))
}

// submit starts a send, and waits until it is accepted.
func submit(t *testing.T, c *client.Client, messages ...client.Message) *client.Receipt {
	t.Helper()
	receipt := c.Start(soon(t), messages...)
	require.NoError(t, receipt.Accepted(soon(t)))
	return receipt
}

// expect checks a pass that a call returned, and releases it with the test.
func expect(t *testing.T, number int, p *client.Pass, err error) *client.Pass {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.Release() })
	require.Equal(t, number, numberOf(p), "the number of the pass")
	require.NoError(t, verify(p))
	return p
}

// receive returns the next pass of a channel, which must be the numbered one.
func receive(t *testing.T, c *client.Client, channel string, number int) *client.Pass {
	t.Helper()
	p, err := c.Recv(soon(t), channel)
	return expect(t, number, p, err)
}

// consume receives and closes the numbered passes, in order.
func consume(t *testing.T, c *client.Client, channel string, numbers ...int) {
	t.Helper()
	for _, number := range numbers {
		require.NoError(t, receive(t, c, channel, number).Close())
	}
}

// either returns the first in a usual run, and the second in a thorough one.
func either[T any](usual, inThorough T) T {
	if *thorough {
		return inThorough
	}
	return usual
}

func checkAndClose(t *testing.T, pass *client.Pass, number int) {
	t.Helper()
	require.Equal(t, number, numberOf(pass))
	require.NoError(t, verify(pass))
	require.NoError(t, pass.Close())
}
