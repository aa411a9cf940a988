package httpd

import "github.com/tensorferry/tensorferry/internal/wire"

func (out sink) cache(c *wire.CacheStatus) {
	var done, total int64
	for _, d := range c.Downloads {
		done, total = done+d.DoneBytes, total+d.TotalBytes
	}
	out.gauge("cache_budget_bytes", "What pulled weights may take.", float64(c.BudgetBytes))
	out.gauge("cache_used_bytes", "Pulled weights, and pulls in progress.", float64(c.UsedBytes))
	out.gauge("cache_weights", "Files of weights in the arena, put or pulled.", float64(len(c.Weights)))
	out.gauge("cache_downloads", "Weights that are on their way.", float64(len(c.Downloads)))
	out.gauge("cache_download_bytes", "The size of the weights that are on their way.", float64(total))
	out.gauge("cache_download_done_bytes", "What has come of the weights that are on their way.", float64(done))
	out.counter("cache_pulls_total", "Weights pulled from another host and verified.", c.Pulls)
	out.counter("cache_borrows_total", "Weights borrowed from a worker of this host.", c.Borrows)
	out.counter("cache_evictions_total", "Pulled weights that were evicted.", c.Evictions)
	out.counter("cache_corrupt_total", "Transfers and own copies of weights that failed verification.", c.Corrupt)
}
