package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

var lockHolds = regexp.MustCompile(`\ntensorferry_lock_held_seconds_count (\d+)\n`)

func TestAScrapeOfManyKeysHoldsTheLockInShortTurns(t *testing.T) {
	const keys = 100_000
	a := plainHost(t).worker("a", "--http", "0")
	c := a.dial("writer")
	sendEach(t, c, keys, func(i int) client.Message { return keyed(fmt.Sprint("k", i), i, 8) })
	holds := func() int {
		_, metrics := a.get("/metrics")
		require.Contains(t, metrics, "\ntensorferry_keys 100000\n")
		require.Contains(t, metrics, "\ntensorferry_key_bytes 800000\n")
		match := lockHolds.FindStringSubmatch(metrics)
		if match == nil {
			return 0
		}
		count, _ := strconv.Atoi(match[1])
		return count
	}

	scraping := within(t, waitLimit)
	scraped := make(chan struct{})
	var slowest time.Duration
	traffic := background(t, func() error {
		for {
			select {
			case <-scraped:
				return nil
			default:
			}
			start := time.Now()
			if _, err := c.Purge(scraping, "a/x"); err != nil {
				return err
			}
			slowest = max(slowest, time.Since(start))
		}
	})
	holds()
	close(scraped)
	require.NoError(t, traffic())
	t.Logf("the slowest call during a scrape took %v", slowest)

	before := holds()
	require.Greater(t, holds()-before, keys/1024, "the turns that one scrape takes")

	before = holds()
	ofScrape := holds() - before
	listed, err := c.Keys(soon(t), "k9999")
	require.NoError(t, err)
	require.Len(t, listed, 11)
	require.Greater(t, holds()-before-2*ofScrape, keys/2048, "the turns that a list of keys takes")
}
