package coordinator

import (
	"context"
	"crypto/rand"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wait"
)

const (
	leaseSeconds = 3
	sagaEvery    = 100 * time.Millisecond
)

// life is the time of one lease. Without one, a coordinator may know an old state,
// so it serves no worker: they must look for another, or know that they have none.
type life struct {
	context.Context
	id string
}

func (c *Coordinator) announce(s *state.State) ([]state.Event, error) {
	if s.Coordinators[c.id] == c.address {
		return nil, nil
	}
	return []state.Event{state.CoordinatorAnnounced{ID: c.id, Address: c.address}}, nil
}

// campaign stands for election until the coordinator stops.
func (c *Coordinator) campaign(ctx context.Context) {
	for ctx.Err() == nil {
		c.warn(ctx, c.serveLease(ctx))
		wait.Sleep(ctx, 500*time.Millisecond)
	}
}

// serveLease takes a lease, stands for election, and leads if it wins. It returns why that has ended.
func (c *Coordinator) serveLease(ctx context.Context) error {
	ttl := concurrency.WithTTL(leaseSeconds)
	session, err := concurrency.NewSession(c.log.client, ttl, concurrency.WithContext(ctx))
	if err != nil {
		return etcdError(err)
	}
	term, end := context.WithCancel(ctx)
	context.AfterFunc(session.Ctx(), end)
	defer func() {
		end()
		session.Orphan()
		resigning, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = c.log.client.Revoke(resigning, session.Lease())
	}()
	if err := c.log.append(term, "coordinator "+c.id, c.announce); err != nil {
		return err
	}
	now := &life{term, c.id + "/" + rand.Text()}
	c.life.Store(now)
	election := concurrency.NewElection(session, c.log.prefix+"leader")
	if err := election.Campaign(term, now.id); err != nil {
		return err
	}
	c.config.Log.Info("elected leader")
	c.leading.Store(true)
	defer c.leading.Store(false)
	return c.lead(term, clientv3.Compare(clientv3.CreateRevision(election.Key()), "=", election.Rev()))
}

// lead runs the sagas and compacts the log. Every write is fenced by the key that
// made it the leader, so nothing of a deposed leader's is stored.
func (c *Coordinator) lead(term context.Context, fence clientv3.Cmp) error {
	sagas := state.Sagas{Stable: c.config.Stable, Silence: c.config.Silence}
	var alive []string
	for tick := 0; term.Err() == nil; tick++ {
		if tick%10 == 0 {
			candidates, err := c.log.client.Get(term, c.log.prefix+"leader/", clientv3.WithPrefix())
			if err != nil {
				return err
			}
			alive = alive[:0]
			for _, pair := range candidates.Kvs {
				alive = append(alive, string(pair.Value))
			}
		}
		confirm := func(s *state.State) ([]state.Event, error) { return sagas.Confirm(s, alive, time.Now()), nil }
		s, _ := c.log.current()
		if due := sagas.Next(s, alive, time.Now()); len(due) > 0 {
			if err := c.log.append(term, "leader "+c.id, confirm, fence); err != nil {
				return err
			}
		}
		if c.log.wantsSnapshot(s) {
			if err := c.log.compact(term, s, fence); err != nil {
				return err
			}
		}
		wait.Sleep(term, sagaEvery)
	}
	return errDeposed
}
