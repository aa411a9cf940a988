package e2e

import (
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAStoppedReaderKeepsItsBytes(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		m := message(to.at("x"), 1, mib)
		m.TTL = 2 * time.Second
		reader := to.clientProcess().do("verify")
		receipt := submit(t, from.dial("writer"), m)
		reader.do("recv x").pause()
		receipt.Cancel()
		for end := time.Now().Add(either(m.TTL+time.Second, 35*time.Second)); time.Now().Before(end); time.Sleep(moment) {
			from.churn()
			_, err := to.observer.Purge(soon(t), to.at("x"))
			require.NoError(t, err)
		}
		reader.resume()
		reader.do("verify").do("finish").do("release")
		require.NoError(t, receipt.Done(soon(t)))
	}, "--retire-after", "1ms", "--segment", "2MiB")
}

func TestCancelsAtRandomPointsLeakNothing(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		random := rand.New(rand.NewPCG(3, 4))
		var kept []*client.Pass
		round := func(i int) {
			receipt := writer.Start(soon(t), message(to.at("x"), i, random.IntN(64*kib), random.IntN(200*kib)))
			switch point := random.IntN(4); point {
			case 0, 1: // on its way, or queued
				if point == 1 {
					require.NoError(t, receipt.Accepted(soon(t)))
				}
				receipt.Cancel()
				require.ErrorIs(t, receipt.Done(soon(t)), client.ErrCancelled)
			default: // delivered
				p := receive(t, reader, "x", i)
				receipt.Cancel()
				require.NoError(t, p.Finish())
				require.NoError(t, receipt.Done(soon(t)))
				kept = append(kept, p)
			}
			if len(kept) > 8 {
				require.NoError(t, errors.Join(verify(kept[0]), kept[0].Release()))
				kept = kept[1:]
			}
		}
		count, warm := either(500, 10_000), int64(0)
		for i := range count {
			round(i)
			if i == count/2 {
				warm = residentBytes(t, from.pid())
			}
		}
		assert.Less(t, residentBytes(t, from.pid()), warm+12*mib)
		require.NoError(t, client.CloseAll(kept))
	})
}
