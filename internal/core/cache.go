package core

import "github.com/tensorferry/tensorferry/internal/wire"

// cache is the weights that this worker has, or is getting.
type cache struct{}

func (c *Core) openCache() {}

// cachePeerDown is called when a link has ended, or could not be made.
func (c *Core) cachePeerDown(*Peer, wire.Error) {}

// tendCache is called before the lock is let go, so it must be cheap when there is nothing to do.
func (c *Core) tendCache() {}

func (c *Core) cacheStatus() wire.CacheStatus { return wire.CacheStatus{} }

// Downloads describes the weights that are on their way.
func (c *Core) Downloads() []wire.DownloadStatus { return nil }

// SetCacheBudget changes the budget.
func (c *Core) SetCacheBudget(int64) {}
