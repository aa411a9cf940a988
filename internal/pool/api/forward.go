package api

import (
	"context"
	"encoding/json"

	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// maxTries is how many workers a command is offered to, if any of several would do.
	maxTries = 4
	// maxStoredAnswer bounds a receipt. Only its worker remembers a larger answer.
	maxStoredAnswer = 16 << 10
)

// workerCommand is a command that a worker carries out.
type workerCommand struct {
	request agent.Request
	// choose lists the workers that could, the best first.
	choose func() ([]*state.Worker, error)
	// upload, if set, sends a job's input.
	upload func(*agent.Conn) error
}

// forward has a command carried out at most once, however often its key is repeated and whichever
// coordinator dies. The log first says which life of which worker gets the command, and that worker
// remembers its answer until the log has that too.
func forward[A any](c *call, command workerCommand) (answer A, _ error) {
	var conn *agent.Conn
	if c.key == "" || c.state.Receipt(c.keyDigest()) == nil {
		var err error
		conn, err = c.dialAny(command.choose)
		if err != nil {
			return answer, err
		}
		defer conn.Close()
	}
	receipt, err := c.commit(func(_ *state.State, receipt *state.Receipt) ([]state.Event, error) {
		if conn == nil {
			return nil, wire.Errorf(wire.Stale, "the pool has just forgotten this idempotency key")
		}
		receipt.Worker, receipt.Life = conn.Worker.Name, conn.Worker.Life
		return nil, nil
	})
	if err == nil && receipt.Answer == nil {
		receipt.Answer, err = c.carryOut(&receipt, conn, command)
	}
	if err != nil {
		return answer, err
	}
	return answer, json.Unmarshal(receipt.Answer, &answer)
}

func (c *call) dialAny(choose func() ([]*state.Worker, error)) (*agent.Conn, error) {
	workers, err := choose()
	if err != nil {
		return nil, err
	} else if len(workers) == 0 {
		return nil, wire.Errorf(wire.Unavailable, "the pool has no available worker")
	}
	for _, w := range workers[:min(len(workers), maxTries)] {
		var conn *agent.Conn
		conn, err = agent.Dial(c, c.server.config.Identity, w)
		if err == nil {
			return conn, nil
		}
	}
	return nil, err
}

// carryOut asks the receipt's worker, through conn if that leads there, and records the answer.
func (c *call) carryOut(receipt *state.Receipt, conn *agent.Conn, command workerCommand) (json.RawMessage, error) {
	if conn == nil || conn.Worker.Life != receipt.Life {
		current, _ := c.server.pool.Current()
		w := current.Workers[receipt.Worker]
		if w == nil || w.Life != receipt.Life || w.State == state.Left {
			return nil, wire.Errorf(wire.Stale, "worker %q was given this command and has ended since, "+
				"so the outcome is unknown; a new idempotency key gives the command again", receipt.Worker)
		}
		var err error
		conn, err = agent.Dial(c, c.server.config.Identity, w)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
	}
	if c.key != "" {
		command.request.Command = receipt.ID
	}
	reply, err := exchange(conn, command.request)
	if err == nil && reply.Ready && command.upload != nil {
		err = command.upload(conn)
		if err == nil {
			reply, err = conn.Await()
		}
	}
	if err != nil {
		return nil, err
	}
	c.recordAnswer(receipt, reply)
	return reply.Answer, nil
}

func exchange(conn *agent.Conn, request agent.Request) (*agent.Reply, error) {
	if err := conn.Send(request); err != nil {
		return nil, err
	}
	return conn.Await()
}

// recordAnswer also records a new job, so that its submitter finds it at once. If that fails,
// the command has succeeded all the same.
func (c *call) recordAnswer(receipt *state.Receipt, reply *agent.Reply) {
	answered := state.CommandAnswered{ID: receipt.ID}
	if len(reply.Answer) <= maxStoredAnswer {
		answered.Answer = reply.Answer
	}
	err := c.server.pool.Append(context.WithoutCancel(c), "worker "+receipt.Worker,
		func(s *state.State) (events []state.Event, _ error) {
			if reply.Task != nil {
				events, _ = s.Record(receipt.Worker, []wire.JobStatus{*reply.Task})
			}
			return append(events, answered), nil
		})
	if err != nil {
		c.server.config.Log.Warn("cannot record a worker's answer", "command", receipt.Command, "cause", err)
	}
}

// findRunning returns a worker that may still be running. One that is lost may be so only to its coordinator.
func findRunning(pool *state.State, name string) (*state.Worker, error) {
	w, err := findWorker(pool, name)
	if err == nil && w.State == state.Left {
		return nil, wire.Errorf(wire.Stale, "worker %q has left the pool", name)
	}
	return w, err
}

// only chooses one worker.
func (c *call) only(name string) func() ([]*state.Worker, error) {
	return func() ([]*state.Worker, error) {
		w, err := findRunning(c.state, name)
		return []*state.Worker{w}, err
	}
}

// query asks a worker for something that changes nothing, and returns the first reply. The
// connection ends with the call at the latest.
func (c *call) query(worker string, request agent.Request) (*agent.Conn, *agent.Reply, error) {
	conn, err := c.dialAny(c.only(worker))
	if err != nil {
		return nil, nil, err
	}
	reply, err := exchange(conn, request)
	return conn, reply, err
}
