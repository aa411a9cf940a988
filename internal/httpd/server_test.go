package httpd

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// site is a server whose worker is whatever status holds.
type site struct {
	*Server
	t      *testing.T
	status atomic.Pointer[wire.Status]
}

func serve(t *testing.T, cfg Config) *site {
	s := &site{t: t}
	s.status.Store(&wire.Status{Name: "a", State: wire.StateAvailable})
	cfg.Addr, cfg.Status = "0", func(bool) *wire.Status { return s.status.Load() }
	cfg.Log = slog.New(slog.DiscardHandler)
	var err error
	s.Server, err = Listen(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func (s *site) open(path string, header http.Header) *http.Response {
	request, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, "http://"+s.Addr()+path, nil)
	require.NoError(s.t, err)
	request.Header = header
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}).Do(request)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

func (s *site) get(path string) (int, string) {
	response := s.open(path, nil)
	body, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return response.StatusCode, string(body)
}

// scrape returns the worker's own series, and their values.
func (s *site) scrape() map[string]string {
	code, body := s.get("/metrics")
	require.Equal(s.t, http.StatusOK, code)
	series := make(map[string]string)
	for _, match := range regexp.MustCompile(`(?m)^tensorferry_(.+) (\S+)$`).FindAllStringSubmatch(body, -1) {
		series[match[1]] = match[2]
	}
	return series
}

func TestAddresses(t *testing.T) {
	for addr, want := range map[string]string{
		"9400": "127.0.0.1:9400", ":9400": "127.0.0.1:9400", "0.0.0.0:0": "0.0.0.0:0", "[::1]:80": "[::1]:80",
	} {
		got, err := complete(addr)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, addr := range []string{"", "localhost", "65536", "-1", ":", "::1", "localhost:http", "http://localhost:9400"} {
		_, err := Listen(Config{Addr: addr})
		assert.ErrorContains(t, err, "is not PORT or HOST:PORT", addr)
	}
	_, err := Listen(Config{Addr: serve(t, Config{}).Addr()})
	assert.ErrorContains(t, err, "address already in use")
}

func TestProbesFollowTheState(t *testing.T) {
	s := serve(t, Config{})
	for _, c := range []struct {
		status        wire.Status
		health, ready int
		body          string
	}{
		{wire.Status{State: wire.StateBooting, Missing: []string{"x", "y"}}, 200, 503, "booting\nmissing: x, y\n"},
		{wire.Status{State: wire.StateAvailable}, 200, 200, "available\n"},
		{wire.Status{State: wire.StateDraining}, 200, 503, "draining\n"},
		{wire.Status{State: wire.StateFaulted, Fault: "Xid 79"}, 503, 503, "faulted\nfault: Xid 79\n"},
	} {
		s.status.Store(&c.status)
		health, _ := s.get("/healthz")
		ready, body := s.get("/readyz")
		assert.Equal(t, []any{c.health, c.ready, c.body}, []any{health, ready, body})
		assert.Equal(t, "1", s.scrape()[`worker_state{state="`+c.status.State+`"}`])
	}
}

func TestProfilesAreServedOnlyOnRequest(t *testing.T) {
	plain, profiled := serve(t, Config{}), serve(t, Config{Pprof: true})
	for path, want := range map[string]int{"": 200, "heap": 200, "profile?seconds=1": 200, "trace?seconds=x": 400, "nothing": 404} {
		code, _ := plain.get("/debug/pprof/" + path)
		assert.Equal(t, http.StatusNotFound, code, path)
		code, body := profiled.get("/debug/pprof/" + path)
		assert.Equal(t, want, code, path)
		assert.NotEmpty(t, body, path)
	}
}

func TestHistogramsAreCumulative(t *testing.T) {
	s, status := serve(t, Config{}), new(wire.Status)
	status.Latencies.Queue.Observe(8*time.Microsecond, 2)
	status.Latencies.Queue.Observe(9*time.Microsecond, 1)
	status.Latencies.Queue.Observe(time.Hour, 1)
	s.status.Store(status)
	assert.Subset(t, s.scrape(), map[string]string{
		`queue_seconds_bucket{le="8e-06"}`:     "2",
		`queue_seconds_bucket{le="1.6e-05"}`:   "3",
		`queue_seconds_bucket{le="67.108864"}`: "3",
		`queue_seconds_bucket{le="+Inf"}`:      "4",
		`queue_seconds_sum`:                    "3600.000025",
		`stage_seconds_count`:                  "0",
	})
}

func TestChannelNamesMakeABoundedNumberOfSeriesEver(t *testing.T) {
	s, ever := serve(t, Config{}), make(map[string]bool)
	for round := range 4 {
		channels := []wire.ChannelStatus{{Name: otherLabel, Depth: 1}}
		for i := range 150 {
			channels = append(channels, wire.ChannelStatus{Name: fmt.Sprint(round, "-", i), Depth: 1, OldestAgeSeconds: 2})
		}
		s.status.Store(&wire.Status{Channels: append(channels, wire.ChannelStatus{Name: `z"} 9\`, Depth: 7})})
		series, total := s.scrape(), 0
		for name, value := range series {
			if strings.HasPrefix(name, "channel_depth{") {
				var depth int
				_, err := fmt.Sscan(value, &depth)
				require.NoError(t, err)
				ever[name], total = true, total+depth
			}
		}
		assert.Equal(t, 158, total)
		assert.Equal(t, "7", series[`channel_depth{channel="z\"} 9\\"}`])
		assert.Equal(t, "2", series[`channel_oldest_age_seconds{channel="(other)"}`])
	}
	assert.Len(t, ever, maxLabels+1)
}

func TestCacheNamesMakeABoundedNumberOfSeriesEver(t *testing.T) {
	s := serve(t, Config{})
	var series map[string]string
	for round := range 2 {
		var caches []wire.NamedCacheStatus
		for i := range 150 {
			caches = append(caches, wire.NamedCacheStatus{Name: fmt.Sprint(round, "-", i), Entries: 1, Bytes: 2, DiskEntries: 3, DiskBytes: 4, Hits: 5, Misses: 6, Evictions: 7})
		}
		s.status.Store(&wire.Status{Cache: wire.CacheStatus{Caches: append(caches, wire.NamedCacheStatus{Name: "largest", Entries: 9})}})
		series = s.scrape()
	}
	assert.Equal(t, "9", series[`cache_entries{cache="largest"}`])
	assert.Equal(t, "0", series[`cache_entries{cache="0-0"}`])
	for i, name := range []string{"entries", "entry_bytes", "disk_entries", "disk_bytes", "hits_total", "misses_total", "entry_evictions_total"} {
		assert.Equal(t, fmt.Sprint(150*(i+1)), series["cache_"+name+`{cache="(other)"}`], name)
	}
	assert.Equal(t, 7*(maxLabels+1), strings.Count(fmt.Sprint(series), "{cache="))
}

func TestTheManualListsExactlyTheMetrics(t *testing.T) {
	s := serve(t, Config{})
	s.status.Store(&wire.Status{Pool: new(wire.PoolStatus), Events: events.New(1).Status(), Device: wire.DeviceStatus{PassesByPath: map[string]uint64{"batch": 1}}})
	_, body := s.get("/metrics")
	assert.Contains(t, body, "\nprocess_resident_memory_bytes ")
	assert.Contains(t, body, "\ngo_goroutines ")
	var served, listed []string
	for _, match := range regexp.MustCompile(`(?m)^# TYPE tensorferry_(\w+)`).FindAllStringSubmatch(body, -1) {
		served = append(served, match[1])
	}
	page, err := os.ReadFile("../../docs/reference/metrics.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Metrics\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, cell := range regexp.MustCompile("(?m)^\\| `[^|]+").FindAllString(section, -1) {
		for _, match := range regexp.MustCompile("`(\\w+)").FindAllStringSubmatch(cell, -1) {
			listed = append(listed, match[1])
		}
	}
	assert.ElementsMatch(t, served, listed)
}

func TestOtherHostsMaySubscribeOnlySoOften(t *testing.T) {
	connects := new(lobby.Tally)
	now, other := time.Now(), netip.MustParseAddr("192.0.2.1")
	for i := range maxConnects + 1 {
		require.Equal(t, i < maxConnects, maySubscribe(connects, other, now))
		require.True(t, maySubscribe(connects, netip.IPv6Loopback(), now))
	}
	require.True(t, maySubscribe(connects, other.Next(), now))
	require.True(t, maySubscribe(connects, other, now.Add(time.Minute)))
}
