package core

import (
	"bytes"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// unwrap decodes the frame that a send encloses, if it has one, and gives the send its one route.
func (c *Core) unwrap(s *send, passes []wire.Pass) (err error) {
	for i := range passes {
		p := &passes[i]
		if len(p.Enclosed) == 0 {
			continue
		} else if len(passes) > 1 || len(p.To) > 0 || p.Key != "" {
			return wire.Errorf(wire.Invalid, "a pass for a graph or a job goes alone, and nowhere else")
		} else if s.enclosed, _, err = new(wire.Codec).Decode(bytes.Clone(p.Enclosed)); err != nil {
			return err
		}
		to := laneKey{Address: wire.Address{Worker: c.config.Name, Name: runningLane}, graph: true}
		switch f := s.enclosed.(type) {
		case *wire.Complete, *wire.Stage, *wire.Steer:
			s.running = true
		case *wire.Submit:
			to.Name = f.Graph
			_, err = c.deployed(f.Graph)
		case *wire.Job:
			to, err = c.jobRoute(s.session, f)
		case *wire.JobResult:
			s.running = true
			to, err = c.resultRoute(s.session, f, p)
		default:
			err = wire.Errorf(wire.Invalid, "a pass cannot enclose a %s frame", wire.Name(f))
		}
		if err != nil {
			return err
		}
		s.routes = append(s.routes, route{to: to})
	}
	return nil
}

// shipEnclosed hands a staged pass to the frame that it encloses.
func (c *Core) shipEnclosed(r *route) {
	switch f := r.leg.send.enclosed.(type) {
	case *wire.Job:
		c.submitJob(r, f)
	case *wire.JobResult:
		c.settle(r, c.takeResult(c.config.Name, f.Attempt, r.pass.safety))
	default:
		c.shipToGraph(r)
	}
}
