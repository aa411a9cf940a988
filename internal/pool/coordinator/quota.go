package coordinator

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wait"
)

const (
	compactionSetting = "--auto-compaction-retention"
	defaultQuota      = 2 << 30
	measureEvery      = time.Minute
	remindEvery       = time.Hour
)

// usage is how full a site's etcd is. At its quota, it takes no more writes.
type usage struct {
	size, quota int64
	compacted   bool // at least once
}

// warning is empty while there is nothing to do.
func (u usage) warning() string {
	figures := fmt.Sprintf("etcd has used %s of its quota of %s, at which it takes no more writes",
		units.Size(u.size), units.Size(u.quota))
	switch {
	case !u.compacted && u.size >= u.quota/10:
		return fmt.Sprintf("%s, and has never been compacted; start it with %s=1h", figures, compactionSetting)
	case u.size >= u.quota/2:
		return fmt.Sprintf("%s; set or shorten its %s and defragment it, or raise its --quota-backend-bytes",
			figures, compactionSetting)
	}
	return ""
}

// watchQuota warns of a site's etcd that is filling up. It never compacts: that affects all of etcd's users.
func (c *Coordinator) watchQuota(ctx context.Context) {
	var logged time.Time
	for ctx.Err() == nil {
		warning := quotaWarning(ctx, c.log.client, c.config.Etcd)
		if ctx.Err() != nil {
			return
		}
		c.warning.Store(warning)
		if warning != "" && time.Since(logged) > remindEvery {
			c.config.Log.Warn(warning)
			logged = time.Now()
		}
		wait.Sleep(ctx, measureEvery)
	}
}

// quotaWarning asks etcd's members in turn. The first that answers speaks for all.
func quotaWarning(ctx context.Context, client *clientv3.Client, etcd Etcd) (warning string) {
	for _, url := range etcd.URLs {
		u, err := measure(ctx, client, etcd, url)
		if err == nil {
			return u.warning()
		}
		warning = fmt.Sprintf("cannot tell how full etcd is, which needs %s: %v", compactionSetting, err)
	}
	return warning
}

func measure(ctx context.Context, client *clientv3.Client, etcd Etcd, url string) (usage, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	status, err := client.Status(ctx, url)
	if err != nil {
		return usage{}, err
	}
	_, err = client.Get(ctx, etcd.prefix()+formatKey, clientv3.WithRev(1))
	compacted := errors.Is(err, rpctypes.ErrCompacted)
	if err != nil && !compacted {
		return usage{}, err
	}
	quota := status.DbSizeQuota
	if quota == 0 {
		quota = cmp.Or(quotaInMetrics(ctx, etcd, url), defaultQuota)
	}
	return usage{status.DbSize, quota, compacted}, nil
}

// quotaInMetrics serves for an etcd before 3.6, whose status lacks the quota. It returns zero if it cannot tell.
func quotaInMetrics(ctx context.Context, etcd Etcd, url string) int64 {
	if !strings.Contains(url, "://") {
		url = "http://" + url
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(url, "/")+"/metrics", nil)
	if err != nil {
		return 0
	}
	secure, _ := etcd.tlsConfig() // the client was made with it
	answer, err := (&http.Transport{TLSClientConfig: secure, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return 0
	}
	defer func() { _ = answer.Body.Close() }()
	for lines := bufio.NewScanner(answer.Body); lines.Scan(); {
		if figure, found := strings.CutPrefix(lines.Text(), "etcd_server_quota_backend_bytes "); found {
			quota, _ := strconv.ParseFloat(figure, 64)
			return int64(quota)
		}
	}
	return 0
}
