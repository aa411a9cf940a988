package soak

import (
	"context"
	"errors"
	"io"
	"strconv"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	interval = 4 * time.Millisecond // between a producer's operations
	inFlight = 128
)

// incomplete is the soak's own code, for a request that is said to be done but lacks outputs.
const incomplete wire.Code = "incomplete"

// producer runs an actor's operations on one connection. Most have no deadline, so
// one that the workers forget is still unanswered at the next rest.
type producer struct {
	*actor
	c          *client.Client
	reserving  sync.Mutex // several reservations could fill the arena that an earlier send waits for
	publishing sync.Mutex
}

func (a *actor) produce(ctx context.Context, c *client.Client) error {
	lost := make(chan error, 1)
	go func() {
		_, err := c.Recv(ctx, "silence")
		lost <- err
	}()
	p := &producer{actor: a, c: c}
	mix := []func(context.Context){
		p.send, p.send, p.send, p.send, p.build, p.publish, p.request, p.job, p.job, p.job,
		p.putEntries, p.matchEntries, p.getEntries, p.useWeights,
	}
	slots := make(chan struct{}, inFlight)
	for {
		select {
		case err := <-lost:
			return err
		case slots <- struct{}{}:
		}
		operation := mix[a.below(len(mix))]
		if a.mostlyJobs.Load() && !a.oneIn(100) {
			operation = p.job
		}
		spawned := a.spawn(func(context.Context) {
			operation(ctx)
			<-slots
		})
		if !spawned {
			<-slots
		}
		if !spawned || !a.mostlyJobs.Load() {
			wait.Sleep(ctx, interval)
		}
	}
}

// message returns a pass without tensors, for one or more workers.
func (p *producer) message() (id string, m client.Message) {
	id, first := p.newID(), p.below(len(sites))
	for i := range max(1, p.below(len(sites))) {
		m.To = append(m.To, sites[(first+i)%len(sites)].name+"/"+inbox)
	}
	m.Metadata = map[string]string{idKey: id}
	return id, m
}

func (p *producer) sizes() []int {
	sizes := make([]int, 1+p.below(6))
	for i := range sizes {
		sizes[i] = p.size(segmentSize / 4)
	}
	return sizes
}

// send sends a batch. Now and then it is one that the producer takes back.
func (p *producer) send(ctx context.Context) {
	batch := make([]client.Message, max(1, p.below(3)))
	variant, bounded := p.below(100), ctx
	for i := range batch {
		id, m := p.message()
		sizes := p.sizes()
		if variant == 0 && i == 0 {
			sizes[0] = segmentSize + p.below(segmentSize/2) // others must retire to make room for it
		} else if variant == 1 {
			m.TTL = 1 + p.upTo(20*time.Millisecond)
		}
		m.Tensors = sealed(id, sizes...)
		batch[i] = m
	}
	if variant == 0 || variant == 2 {
		var cancel context.CancelFunc
		bounded, cancel = context.WithTimeout(ctx, 50*time.Millisecond+p.upTo(200*time.Millisecond))
		defer cancel()
	}
	routes := p.announce(variant <= 3, batch...)
	receipt := p.c.Start(bounded, batch...)
	if variant == 3 {
		time.AfterFunc(p.upTo(5*time.Millisecond), receipt.Cancel)
	}
	if receipt.Staged(ctx) == nil {
		for _, m := range batch {
			for _, t := range m.Tensors {
				clear(t.Data) // as a model's next step would
			}
		}
	}
	p.follow(ctx, routes, receipt)
}

// build writes a pass straight into the arena.
func (p *producer) build(ctx context.Context) {
	if !p.reserving.TryLock() {
		return
	}
	defer p.reserving.Unlock()
	reservation, err := p.c.Reserve(ctx, blank([]int{p.size(segmentSize / 4)})...)
	if err != nil {
		return
	}
	id, m := p.message()
	seal(id, reservation.Tensors)
	wait.Sleep(ctx, p.upTo(10*time.Millisecond))
	whole := m
	whole.Tensors = reservation.Tensors
	routes := p.announce(false, whole)
	p.follow(ctx, routes, reservation.Start(ctx, m))
}

// announce records a batch that is about to be sent, and returns an entry for each destination.
func (p *producer) announce(revocable bool, batch ...client.Message) (routes []entry) {
	for _, m := range batch {
		for _, to := range m.To {
			address, _ := wire.ParseAddress(to)
			routes = append(routes, p.open(m.Metadata[idKey], address.Worker, bytesOf(m.Tensors), revocable))
		}
	}
	return routes
}

func (p *producer) open(id, to string, bytes int64, revocable bool) entry {
	p.record(entry{Event: sent, ID: id, To: to, Bytes: bytes, Revocable: revocable})
	return entry{ID: id, To: to}
}

func (p *producer) follow(ctx context.Context, routes []entry, receipt *client.Receipt) {
	tell := func(event event, err error) {
		each, _ := errors.AsType[*client.SendError](err)
		for i, route := range routes {
			if each != nil {
				err = each.Outcomes[i].Err
				route.Certain = each.Outcomes[i].Result == client.Failed
			}
			p.answer(ctx, route, event, err)
		}
	}
	tell(accepted, receipt.Accepted(ctx))
	tell(done, receipt.Done(ctx))
}

// answer records an answer, unless the producer is exiting, and reports whether it was a success.
func (p *producer) answer(ctx context.Context, route entry, event event, err error) bool {
	if ctx.Err() == nil {
		p.record(route.with(event, err))
	}
	return err == nil
}

// publish publishes a pass in place of the last, and fetches that of some worker.
// Either may fail, as keys expire; only their bytes are checked.
func (p *producer) publish(ctx context.Context) {
	const key = "latest"
	id := p.newID()
	tensors, metadata := sealed(id, p.sizes()...), map[string]string{idKey: id}
	_ = p.c.TrySend(ctx, client.Message{Key: key, TTL: 200 * time.Millisecond, Tensors: tensors, Metadata: metadata})
	if pass, err := p.c.Fetch(ctx, sites[p.below(len(sites))].name+"/"+key); err == nil {
		p.keep(p.verifyPass(pass.Metadata()[idKey], pass), longestHold)
	}
}

func (p *producer) request(ctx context.Context) {
	id, revocable := p.newID(), p.oneIn(20)
	inputs := sealed(after(id, 0), p.size(smallTensor))
	inputs[0].Name = "x"
	route := p.open(id, toGraph, bytesOf(inputs), revocable)
	s, err := p.c.Submit(ctx, client.Request{Graph: graphName, Inputs: inputs, Params: []byte(id)})
	if !p.answer(ctx, route, accepted, err) {
		return
	}
	defer s.Close()
	if revocable {
		defer time.AfterFunc(p.upTo(5*time.Millisecond), s.Cancel).Stop()
	}
	var got [turns + 1]int
	output, err := s.Next()
	for ; err == nil; output, err = s.Next() {
		steps := turns
		if output.Name == "x" {
			steps = stepsBefore(output.Loops)
		}
		got[steps]++
		p.keep(p.verifyView(after(id, steps+1), output.Tensors, output.Release), longestHold)
	}
	if err == io.EOF && got == [...]int{1, 1, 1, 1} {
		err = nil
	} else if err == io.EOF {
		err = wire.Errorf(incomplete, "it ended well with %v outputs of its steps", got)
	}
	p.answer(ctx, route, done, err)
}

func (p *producer) job(ctx context.Context) {
	id := p.newID()
	job := client.Job{Channel: jobChannel, Metadata: map[string]string{idKey: id}, Patience: timeout}
	job.Tensors = sealed(after(id, 0), p.size(smallTensor))
	if p.oneIn(2) {
		job.Channel = supervisedChannel
	}
	if p.oneIn(2) && !p.mostlyJobs.Load() {
		job.Labels = [][]string{{labelOf(sites[p.below(len(sites))])}}
	}
	if p.oneIn(20) {
		job.Timeout = 1 + p.upTo(20*time.Millisecond)
	}
	cancels := p.oneIn(20)
	route := entry{ID: id, To: toJobs, Bytes: bytesOf(job.Tensors), Revocable: cancels || job.Timeout > 0}
	if p.oneIn(4) {
		number := p.below(len(sites))
		for p.mostlyJobs.Load() && sites[number].killable { // the other producers rest, and publish none
			number = p.below(len(sites))
		}
		job.Weights = []string{weightsHashes()[number]}
		route.Weights = true
	}
	p.record(route.with(sent, nil))
	job.Watch = func(status *client.JobStatus, _ []client.LogLine) {
		if status.Over() {
			p.record(route.with(ended, nil))
		}
	}
	run, err := p.c.SubmitJob(ctx, job)
	if err == nil {
		route.Job = run.ID
	}
	if !p.answer(ctx, route, accepted, err) {
		return
	}
	defer run.Close()
	if cancels { // the outcome tells whether that came in time
		cancel := func() { _, _ = p.c.CancelJob(ctx, run.ID, p.oneIn(2)) }
		defer time.AfterFunc(p.upTo(20*time.Millisecond), cancel).Stop()
	}
	result, err := run.Wait(ctx)
	if result != nil {
		route.Attempt, _ = strconv.Atoi(result.Metadata()[attemptKey]) // no runner begins attempt 0
		p.keep(p.verifyPass(after(id, 1), result), longestHold)
	} else if err == nil {
		err = wire.Errorf(incomplete, "it completed without its result")
	}
	p.answer(ctx, route, done, err)
}

func labelOf(s site) string { return "site=" + s.name }
