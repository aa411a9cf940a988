package e2e

import (
	"bytes"
	"context"
	bin "encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// serial returns a tensor that begins with its number and ends with its checksum.
func serial(number, position int) tensor.Tensor {
	data := append(bin.LittleEndian.AppendUint64(nil, uint64(number)), pattern(number, "s", number%1021)...)
	data = bin.LittleEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
	return tensor.Tensor{Name: strconv.Itoa(position), DType: tensor.U8, Shape: []int64{int64(len(data))}, Data: data}
}

// countSerials is a client process's order.
func countSerials(ctx context.Context, c *client.Client, channel string, count int) error {
	for next := 0; next < count; {
		p, err := c.Recv(ctx, channel)
		if err != nil {
			return err
		}
		for _, t := range p.Tensors() {
			body, sum := t.Data[:len(t.Data)-4], t.Data[len(t.Data)-4:]
			if crc32.ChecksumIEEE(body) != bin.LittleEndian.Uint32(sum) {
				return fmt.Errorf("tensor %d is torn", next)
			} else if number := bin.LittleEndian.Uint64(body); number != uint64(next) {
				return fmt.Errorf("tensor %d came in place of %d", number, next)
			}
			next++
		}
		if err := p.Close(); err != nil {
			return err
		}
	}
	fmt.Println("counted")
	return nil
}

func TestFourReadersGetEveryTensorWholeOnceAndInOrder(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	count := either(100_000, 1_000_000)
	var readers []*clientProcess
	for i, w := range []*worker{a, a, b, b} {
		readers = append(readers, w.clientProcess().do("count", fmt.Sprint("r", i), count))
	}
	writer, random := a.dial("writer"), rand.New(rand.NewPCG(1, 3))
	for number := 0; number < count; {
		m := message("a/r0 a/r1 b/r2 b/r3", 0)
		for position := range min(1<<random.IntN(10), count-number) { // with a lease, and too large for one
			m.Tensors = append(m.Tensors, serial(number, position))
			number++
		}
		send(t, writer, m)
	}
	for _, reader := range readers {
		reader.stdout.await(t, "counted")
	}
	awaitEmpty(a, b)
}

func TestChurnOfAllSizesStarvesNothingAndLeavesTheArenaWhole(t *testing.T) {
	t.Parallel()
	const arena = 256 * mib
	source := bytes.Repeat(noise(), 7)
	sized := func(key string, round, size int) client.Message {
		t := ofSize(int64(size))
		t.Data = source[round%mib:][:size]
		return client.Message{Key: key, Tensors: []tensor.Tensor{t}}
	}
	for _, segment := range []string{"256MiB", "16MiB"} {
		t.Run("segments of "+segment, func(t *testing.T) {
			a := newSerialHost(t).worker("a", "--arena", "256MiB", "--segment", segment)
			c, random := a.dial("churn"), rand.New(rand.NewPCG(1, 7))
			rounds := either(400, 20_000)
			expiring := make(map[int][]client.Message)
			churn := func(round int) {
				m := sized(fmt.Sprint(round), round, int(64*math.Exp2(20*random.Float64())))
				if err := c.TrySend(soon(t), m); err == nil {
					end := round + 1 + random.IntN(100)
					expiring[end] = append(expiring[end], m)
				} else {
					require.ErrorIs(t, err, client.ErrFull)
				}
			}
			dropExpired := func(round int) {
				for _, m := range expiring[round] {
					p, err := c.Fetch(soon(t), a.at(m.Key))
					require.NoError(t, err)
					require.True(t, bytes.Equal(m.Tensors[0].Data, p.At(0).Data), "the bytes of round %s", m.Key)
					require.NoError(t, p.Close())
					require.NoError(t, c.Drop(soon(t), a.at(m.Key)))
				}
				delete(expiring, round)
			}
			round := 0
			step := func() {
				churn(round)
				dropExpired(round)
				round++
			}
			for round < rounds {
				for range 200 {
					step()
				}
				// The largest free run is real.
				r, err := c.Reserve(soon(t), ofSize(a.status().Arena.LargestFreeBytes))
				require.NoError(t, err)
				r.Abort()

				// Chance would never leave this much free in one piece, so the churn must make way.
				large := make(chan error, 1)
				go func() {
					r, err := a.observer.Reserve(soon(t), ofSize(arena/8*7))
					if err == nil {
						r.Abort()
					}
					large <- err
				}()
				for len(large) == 0 {
					step()
				}
				require.NoError(t, <-large)
			}
			for ; len(expiring) > 0; round++ {
				dropExpired(round)
			}
			awaitEmpty(a)
			r, err := c.Reserve(soon(t), ofSize(arena))
			require.NoError(t, err)
			require.Zero(t, a.status().Arena.LargestFreeBytes)
			r.Abort()
			a.await("has one free run", func(s *client.Status) bool { return s.Arena.LargestFreeBytes == arena })
		})
	}
}
