package e2e

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tensorferry/tensorferry/client"
)

// arrival is one pass at one address.
type arrival struct {
	number int
	to     string
}

// ledger compares what senders were told with what consumers did.
type ledger struct {
	mu       sync.Mutex
	told     map[arrival]client.Result
	finished map[arrival]int
}

// perProducer spaces the producers' pass numbers apart.
const perProducer = 1 << 20

var mixedChannels = []string{"a/x", "a/y", "b/x", "b/y"}

// Producers on both workers send in every way, with deadlines and cancels that
// strike at any point, into arenas and channels that are too small for them.
func TestEveryPassOfAMixedLoadIsDeliveredOrReportedFailed(t *testing.T) {
	h := newHost(t)
	flags := []string{"--segment", "2MiB", "--channel-limit", "3MiB", "--retire-after", "1ms"}
	workers := []*worker{h.worker("a", flags...), h.worker("b", flags...)}
	l := &ledger{told: make(map[arrival]client.Result), finished: make(map[arrival]int)}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var producers, consumers sync.WaitGroup
	for i, address := range mixedChannels {
		consumer, producer := workers[i/2].dial("consumer"), workers[i/2].dial("producer")
		consumers.Go(func() { l.consume(ctx, t, consumer, address, rand.New(rand.NewPCG(1, uint64(i)))) })
		producers.Go(func() { l.produce(t, producer, i*perProducer, rand.New(rand.NewPCG(2, uint64(i)))) })
	}
	producers.Wait()
	stop()
	consumers.Wait()

	delivered := 0
	for at, result := range l.told {
		want := map[client.Result]int{client.OK: 1}[result]
		if result != client.Unknown {
			assert.Equal(t, want, l.finished[at], "times that %v was finished, having been reported %s", at, result)
			delivered += want
		}
	}
	assert.Greater(t, delivered, len(l.told)/4)
	awaitEmpty(workers...)
}

func (l *ledger) produce(t *testing.T, c *client.Client, first int, random *rand.Rand) {
	var open sync.WaitGroup
	defer open.Wait()
	window := make(chan struct{}, 6)
	for number := first; number < first+scaled(1200) && !t.Failed(); number++ {
		m := message("", number, random.IntN(1<<random.IntN(22)), random.IntN(kib))
		for _, i := range random.Perm(len(mixedChannels))[:1+random.IntN(3)] {
			m.To = append(m.To, mixedChannels[i])
		}
		ctx, brief := soon(t), time.Duration(1+random.IntN(5000))*time.Microsecond
		trouble := random.IntN(8)
		switch trouble {
		case 0:
			ctx = within(t, brief)
		case 1:
			m.TTL = brief
		}
		window <- struct{}{}
		receipt := c.Start(ctx, m)
		open.Go(func() {
			defer func() { <-window }()
			if trouble == 2 {
				time.Sleep(brief)
				receipt.Cancel()
			}
			err := receipt.Done(soon(t))
			if failure, ok := errors.AsType[*client.SendError](err); trouble > 2 || !ok && !errors.Is(err, client.ErrCancelled) {
				assert.NoError(t, err, "pass %d", number)
			} else {
				l.record(number, m.To, failure, client.Failed)
			}
			if err == nil {
				l.record(number, m.To, nil, client.OK)
			}
		})
	}
}

// record notes the outcomes of a failure, or if it has none, one result for all.
func (l *ledger) record(number int, to []string, failure *client.SendError, all client.Result) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, address := range to {
		l.told[arrival{number, address}] = all
		if failure != nil {
			l.told[arrival{number, address}] = failure.Outcomes[i].Result
		}
	}
}

func (l *ledger) consume(ctx context.Context, t *testing.T, c *client.Client, address string, random *rand.Rand) {
	_, channel, _ := strings.Cut(address, "/")
	next := make(map[int]int) // by producer
	for {
		p, err := c.Recv(ctx, channel)
		if err != nil {
			assert.ErrorIs(t, err, context.Canceled)
			return
		}
		if random.IntN(4) == 0 {
			assert.NoError(t, p.Release("t1"))
		}
		if random.IntN(6) == 0 {
			assert.NoError(t, errors.Join(p.Requeue(), verify(p), p.Release()))
			continue
		}
		number := numberOf(p)
		assert.GreaterOrEqual(t, number, next[number/perProducer], "the order at %s", address)
		next[number/perProducer] = number + 1
		l.mu.Lock()
		l.finished[arrival{number, address}]++
		l.mu.Unlock()
		assert.NoError(t, errors.Join(p.Finish(), verify(p), p.Close()))
	}
}
