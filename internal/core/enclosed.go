package core

import (
	"bytes"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// unwrap decodes the frame that a send encloses, if it has one.
func (c *Core) unwrap(s *send, passes []wire.Pass) (err error) {
	for i := range passes {
		if p := &passes[i]; len(p.Enclosed) == 0 {
			continue
		} else if len(passes) > 1 || len(p.To) > 0 || p.Key != "" {
			return wire.Errorf(wire.Invalid, "a pass for a graph goes alone, and nowhere else")
		} else if s.enclosed, _, err = new(wire.Codec).Decode(bytes.Clone(p.Enclosed)); err != nil {
			return err
		}
		to := laneKey{Address: wire.Address{Worker: c.config.Name, Name: runningLane}, graph: true}
		switch f := s.enclosed.(type) {
		case *wire.Complete, *wire.Stage, *wire.Steer:
			s.running = true
		case *wire.Submit:
			if _, err := c.deployed(f.Graph); err != nil {
				return err
			}
			to.Name = f.Graph
		default:
			return wire.Errorf(wire.Invalid, "a pass cannot enclose a %s frame", wire.Name(f))
		}
		s.routes = append(s.routes, route{to: to})
	}
	return nil
}
