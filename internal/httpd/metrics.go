package httpd

import (
	"log/slog"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxScrapes = 8 // at once

func metrics(cfg Config) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		&collector{
			status:   cfg.Status,
			channels: labels{named: make(map[string]bool)},
			caches:   labels{named: make(map[string]bool)},
		},
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collectors.NewGoCollector(),
	)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog:            slog.NewLogLogger(cfg.Log.Handler(), slog.LevelWarn),
		ErrorHandling:       promhttp.ContinueOnError,
		MaxRequestsInFlight: maxScrapes,
	})
}

// collector turns one Status into all the metrics of a scrape, so that they
// agree with each other and cost nothing between scrapes.
type collector struct {
	status           func(details bool) *wire.Status
	channels, caches labels
}

// Describe is empty, which tells the registry to check only what is collected.
func (*collector) Describe(chan<- *prometheus.Desc) {}

func (c *collector) Collect(metrics chan<- prometheus.Metric) {
	s, out := c.status(true), sink(metrics)
	out.worker(s)
	out.traffic(s)
	out.memory(s)
	out.cache(&s.Cache)
	out.jobs(s)
	out.events(&s.Events)
	for label, row := range c.channels.foldChannels(s.Channels) {
		out.channel(label, row)
	}
	for label, row := range c.caches.foldCaches(s.Cache.Caches) {
		out.namedCache(label, row)
	}
}

func (out sink) worker(s *wire.Status) {
	out.gauge("worker_info", "Always 1; the labels describe the worker.", 1,
		"worker", s.Name, "device", s.Device.Kind, "uuid", s.Device.UUID, "copy_path", s.Device.CopyPath)
	for _, state := range []string{wire.StateBooting, wire.StateAvailable, wire.StateDraining, wire.StateFaulted,
		wire.StateStopped} {
		value := 0.0
		if state == s.State {
			value = 1
		}
		out.gauge("worker_state", "1 for the worker's state, 0 for the others.", value, "state", state)
	}
	out.gauge("uptime_seconds", "Time since the worker started.", s.UptimeSeconds)
	out.gauge("warnings", "Slow paths that status names.", float64(len(s.Warnings)))
	out.gauge("clients", "Connected clients.", float64(s.Clients))
	out.gauge("peers", "Linked workers.", float64(len(s.Peers)))
	out.counter("links_lost_total", "Links that ended without a drain.", s.LinksLost)
	if p := s.Pool; p != nil {
		out.gauge("pool_coordinator_up", "1 while a coordinator is reached.", float64(min(len(p.Coordinator), 1)))
		out.gauge("pool_members", "Workers that the pool hears from.", float64(len(p.Members)))
		out.counter("pool_workers_lost_total", "Workers that the pool has lost.", p.WorkersLost)
		out.counter("pulled_bytes_total", "Bytes that came from other hosts.", s.BytesPulled)
	}
}

func (out sink) traffic(s *wire.Status) {
	out.counter("staged_passes_total", "Passes put in the arena.", s.PassesStaged)
	out.counter("staged_bytes_total", "Bytes put in the arena.", s.BytesStaged)
	out.counter("delivered_passes_total", "Passes handed to consumers.", s.PassesDelivered)
	out.counter("delivered_bytes_total", "Bytes handed to consumers.", s.BytesDelivered)
	out.counter("redeliveries_total", "Deliveries of a pass whose consumer died with it.", s.Redeliveries)
	out.counter("device_syncs_total", "Waits for the copy stream.", s.DeviceSyncs)
	out.counter("device_copies_total", "Copies given to the device, after merging.", s.DeviceCopies)
	for path, passes := range s.Device.PassesByPath {
		out.counter("device_passes_total", "A GPU's passes, by how they were copied.", passes, "path", path)
	}
	out.gauge("waiting_sends", "Sends that wait for a channel's limit or for space.", float64(s.WaitingSends))
	out.histogram("stage_seconds", "From a send's arrival until its bytes are in the arena.", &s.Latencies.Stage)
	out.histogram("queue_seconds", "From entering a channel until a consumer takes the pass.", &s.Latencies.Queue)
	out.histogram("done_seconds", "From a send's arrival until its end at a channel.", &s.Latencies.Done)
	out.histogram("lock_held_seconds", "From taking the worker's lock until letting it go.", &s.Latencies.Lock)
}

func (out sink) memory(s *wire.Status) {
	out.gauge("arena_limit_bytes", "What the arena may grow to.", float64(s.Arena.LimitBytes))
	out.gauge("arena_capacity_bytes", "The size of the arena's segments.", float64(s.Arena.CapacityBytes))
	out.gauge("arena_used_bytes", "Tensors and reservations, with padding.", float64(s.Arena.UsedBytes))
	out.gauge("arena_lent_bytes", "Space lent to clients ahead of need.", float64(s.Arena.LentBytes))
	out.gauge("arena_largest_free_bytes", "The largest free run.", float64(s.Arena.LargestFreeBytes))
	out.gauge("arena_spilled_bytes", "Tensors in spill files.", float64(s.Arena.SpilledBytes))
	out.gauge("arena_segments", "Segments of the arena.", float64(s.Arena.Segments))
	out.gauge("arena_pinned_bytes", "Memory registered with the GPU.", float64(s.Device.PinnedBytes))
	out.gauge("arena_unpinned_bytes", "Memory that could not be registered with the GPU.",
		float64(s.Device.UnpinnedBytes))
	out.gauge("device_imports", "Clients' device allocations that are open.", float64(s.Device.Imports))
	out.gauge("tensors", "Live descriptors.", float64(s.Tensors))
	var published int64
	for _, key := range s.Keys {
		published += key.Bytes
	}
	out.gauge("keys", "Published passes.", float64(len(s.Keys)))
	out.gauge("key_bytes", "Bytes of the published passes.", float64(published))
	var oldest float64
	for _, holder := range s.Holders {
		oldest = max(oldest, holder.AgeSeconds)
	}
	out.gauge("oldest_hold_age_seconds", "Age of the oldest hold.", oldest)
}

func (out sink) events(e *wire.EventsStatus) {
	for class, published := range e.Published {
		out.counter("events_published_total", "Events published.", published, "class", string(class))
		out.counter("events_coalesced_total", "Events replaced by a newer one.", e.Coalesced[class], "class",
			string(class))
		out.counter("events_lost_total", "Events dropped or rejected.", e.Lost[class], "class", string(class))
	}
	for kind := range wire.NumEventKinds {
		if info := kind.Info(); info.Family() == "request" && info.Class == wire.ClassTerminal {
			out.counter("ended_passes_total", "Passes sent to this worker that have ended.", e.Terminals[info.Name],
				"outcome", string(info.Outcome))
		}
	}
	out.gauge("event_subscribers", "Subscribers to the events.", float64(e.Subscribers))
	out.counter("event_subscribers_cut_total", "Subscribers cut off for falling behind.", e.SubscribersCut)
}

func (out sink) channel(label string, c wire.ChannelStatus) {
	out.gauge("channel_depth", "Passes that wait for a consumer.", float64(c.Depth), "channel", label)
	out.gauge("channel_bytes", "Bytes of the passes that wait for a consumer.", float64(c.Bytes), "channel", label)
	out.gauge("channel_unfinished", "Passes that consumers have and have not ended.", float64(c.Unfinished), "channel",
		label)
	out.gauge("channel_consumers", "Clients that wait on the channel or have one of its passes.", float64(c.Consumers),
		"channel", label)
	out.gauge("channel_oldest_age_seconds", "Age of the oldest pass that waits.", c.OldestAgeSeconds, "channel", label)
}

// sink takes a scrape's metrics. Labels are given as name, value, name, value.
// Their values must be valid UTF-8, as the names of workers and channels are.
type sink chan<- prometheus.Metric

func (out sink) gauge(name, help string, value float64, labels ...string) {
	out <- prometheus.MustNewConstMetric(describe(name, help, labels), prometheus.GaugeValue, value)
}

func (out sink) counter(name, help string, value uint64, labels ...string) {
	out <- prometheus.MustNewConstMetric(describe(name, help, labels), prometheus.CounterValue, float64(value))
}

func (out sink) histogram(name, help string, h *wire.Histogram) {
	buckets, count := make(map[float64]uint64), uint64(0)
	for i, n := range h.Counts {
		count += n
		if i < len(h.Counts)-1 {
			buckets[float64(h.Bound(i).Microseconds())/1e6] = count
		}
	}
	out <- prometheus.MustNewConstHistogram(describe(name, help, nil), count, h.Sum.Seconds(), buckets)
}

func describe(name, help string, pairs []string) *prometheus.Desc {
	labels := make(prometheus.Labels, len(pairs)/2)
	for i := 0; i < len(pairs); i += 2 {
		labels[pairs[i]] = pairs[i+1]
	}
	return prometheus.NewDesc("tensorferry_"+name, help, nil, labels)
}

func (out sink) jobs(s *wire.Status) {
	j := &s.Jobs
	out.gauge("jobs_active", "Jobs that the worker has accepted and not ended.", float64(j.Active))
	out.gauge("jobs_pending", "Jobs that it owns, and that no worker has.", float64(j.Pending))
	out.gauge("jobs_placed", "Jobs that it owns, and that a worker has.", float64(j.Placed))
	out.gauge("jobs_unrecorded", "Jobs whose state the pool has yet to acknowledge.", float64(j.Unrecorded))
	out.counter("job_retries_total", "Attempts that followed a lost one.", j.Retries)
	for outcome, count := range map[string]uint64{wire.JobCompleted: j.Completed, wire.JobFailed: j.Failed,
		wire.JobCancelled: j.Cancelled} {
		out.counter("jobs_total", "Jobs that it has owned, by outcome.", count, "outcome", outcome)
	}
	counts := map[string]float64{wire.RunnerSpare: 0, wire.RunnerRejected: 0, wire.RunnerStarting: 0,
		wire.RunnerDownloading: 0, wire.RunnerRunning: 0, wire.RunnerFailed: 0}
	for _, r := range s.Runners {
		counts[r.Status]++
	}
	for status, count := range counts {
		out.gauge("runners", "Runners of jobs and configured runners, by status.", count, "status", status)
	}
}

func (out sink) cache(c *wire.CacheStatus) {
	var done, total int64
	for _, d := range c.Downloads {
		done += d.DoneBytes
		total += d.TotalBytes
	}
	out.gauge("cache_budget_bytes", "What cache entries and pulled weights may take.", float64(c.BudgetBytes))
	out.gauge("cache_used_bytes", "Cache entries, pulled weights, and pulls in progress.", float64(c.UsedBytes))
	out.gauge("cache_weights", "Files of weights in the arena, put or pulled.", float64(len(c.Weights)))
	out.gauge("cache_downloads", "Weights that are on their way.", float64(len(c.Downloads)))
	out.gauge("cache_download_bytes", "The size of the weights that are on their way.", float64(total))
	out.gauge("cache_download_done_bytes", "What has come of the weights that are on their way.", float64(done))
	out.counter("cache_pulls_total", "Weights pulled from another host and verified.", c.Pulls)
	out.counter("cache_borrows_total", "Weights borrowed from a worker of this host.", c.Borrows)
	out.counter("cache_evictions_total", "Pulled weights that were evicted.", c.Evictions)
	out.counter("cache_corrupt_total", "Transfers and own copies of weights that failed verification.", c.Corrupt)
}

func (out sink) namedCache(label string, c wire.NamedCacheStatus) {
	out.gauge("cache_entries", "Entries in memory, on disk or both.", float64(c.Entries), "cache", label)
	out.gauge("cache_entry_bytes", "Bytes of the entries in memory.", float64(c.Bytes), "cache", label)
	out.gauge("cache_disk_entries", "Entries on disk.", float64(c.DiskEntries), "cache", label)
	out.gauge("cache_disk_bytes", "Bytes of the entries on disk.", float64(c.DiskBytes), "cache", label)
	out.counter("cache_hits_total", "Entries that the worker's clients got.", c.Hits, "cache", label)
	out.counter("cache_misses_total", "Keys that they matched or asked for in vain.", c.Misses, "cache", label)
	out.counter("cache_entry_evictions_total", "Entries that were evicted from memory.", c.Evictions, "cache", label)
}
