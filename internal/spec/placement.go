package spec

import (
	"cmp"
	"regexp"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

var deviceForm = regexp.MustCompile(`^(auto|cpu|cuda:[0-9]+)$`)

// Worker returns the id of the named worker.
func (g *Graph) Worker(name string) (WorkerID, bool) {
	i := slices.IndexFunc(g.Workers, func(w Worker) bool { return w.Name == name })
	return WorkerID(max(i, 0)), i >= 0
}

func (c *compiler) readWorker(at *yaml.Node) WorkerID {
	if id, known := c.Worker(c.text(at, "a worker")); known {
		return id
	} else if err := wire.CheckWorkerName(at.Value); err != nil {
		c.errorf(at, "%v", err)
	} else if len(c.Workers) >= maxWorkers {
		c.errorf(at, "the graph has more than %d workers, which is the limit", maxWorkers)
		return 0
	}
	c.Workers = append(c.Workers, Worker{Name: at.Value})
	return WorkerID(len(c.Workers) - 1)
}

// claim is a node's name in one walk, or with no walk, in all.
type claim struct {
	name NameID
	walk *Walk
}

func (c *compiler) readPlacement(placement, workers *yaml.Node) {
	for _, p := range c.pairs(workers, "workers") {
		w := &c.Workers[c.readWorker(p.key)]
		settings := c.fields(p.value, "a worker", "device", "arena", "segment", "spill")
		for _, key := range []string{"device", "arena", "segment"} {
			if at := settings[key]; at != nil {
				w.Flags = append(w.Flags, "--"+key+"="+c.text(at, key))
				if _, err := units.ParseSize(at.Value); err != nil && key != "device" {
					c.errorf(at, "%s: %v", key, err)
				} else if key == "device" && !deviceForm.MatchString(at.Value) {
					c.errorf(at, "the device %.80q is not auto, cpu or cuda:N", at.Value)
				}
			}
		}
		if settings["spill"] != nil {
			w.Spill = c.text(settings["spill"], "spill")
		}
	}
	claims, before := make(map[claim]*Stage), len(c.mistakes)
	for _, entry := range items(placement) {
		if len(c.Stages) <= maxNodes { // a further entry could place nothing
			c.readEntry(entry, claims)
		}
	}
	if n := len(c.Workers) + c.Vacancies(); n > maxWorkers {
		c.errorf(placement, "the graph may need %d workers, above the limit of %d", n, maxWorkers)
	}
	clean := len(c.mistakes) == before
	for _, n := range c.Nodes {
		n.Stage = cmp.Or(claims[claim{n.NameID, n.Walk}], claims[claim{name: n.NameID}])
		if n.Stage != nil && clean {
			n.Stage = c.Stages[n.Stage.Index+n.Part]
		}
		if n.Stage != nil && !slices.Contains(n.Stage.Names, n.NameID) {
			n.Stage.Names = append(n.Stage.Names, n.NameID)
		} else if n.Stage == nil && clean {
			c.errorf(c.places[n], "node %q of walk %q has no placement", n.Name, n.Walk.Name)
		}
	}
	for _, s := range c.Stages {
		if len(s.Names) == 0 && s.Part == 0 && clean {
			c.errorf(c.places[s], "this entry places no node in any walk")
		}
	}
}

// readNamed returns the groups of an entry that names its workers: by replica, and then by stage.
func (c *compiler) readNamed(s *Stage, list *yaml.Node) [][]WorkerID {
	var workers []WorkerID
	for _, item := range items(list) {
		id := c.readWorker(item)
		if slices.Contains(workers, id) {
			c.errorf(item, "worker %q is listed twice", item.Value)
			return nil
		}
		workers = append(workers, id)
	}
	if len(workers)%s.Group != 0 {
		c.errorf(list, "%d workers do not divide into groups of %d", len(workers), s.Group)
	} else if len(workers)%(s.Group*s.Parts) != 0 {
		c.errorf(list, "%d stages need %d workers for each replica, and the entry has %d",
			s.Parts, s.Group*s.Parts, len(workers))
	}
	s.Size = len(workers) / s.Parts
	return slices.Collect(slices.Chunk(workers, s.Group))
}

// addStages adds the stages of an entry, which are like its first, and shares the groups and layers among them.
func (c *compiler) addStages(first *Stage, groups [][]WorkerID, entry *yaml.Node) {
	total := first.Layers.Total
	for part := range first.Parts {
		s := *first
		s.Index, s.Part = len(c.Stages), part
		s.Layers.Start, s.Layers.Stop = total*part/s.Parts, total*(part+1)/s.Parts
		for i := part; i < len(groups); i += s.Parts {
			s.Replicas = append(s.Replicas, groups[i])
		}
		c.Stages = append(c.Stages, &s)
		c.places[&s] = entry
	}
}

// readEntry reads an entry of the placement, and claims its nodes for its first stage.
func (c *compiler) readEntry(entry *yaml.Node, claims map[claim]*Stage) {
	for _, key := range needKeys {
		if at := valueOf(entry, key); at != nil {
			c.errorf(at, `%q belongs to a node, beside its "inputs", and not to its placement`, key)
			return
		}
	}
	f := c.fields(entry, "a placement",
		"nodes", "walks", "workers", "labels", "exclude", "replicas", "group", "command")
	s := &Stage{Group: c.numberOr(f["group"], "group", 1, maxWorkers, 1)}
	s.Layers.Total, s.Parts = c.entryNeeds(items(f["nodes"]))
	var groups [][]WorkerID
	switch byLabels := f["labels"] != nil || f["exclude"] != nil || f["replicas"] != nil; {
	case len(items(f["nodes"])) == 0 || !byLabels && len(items(f["workers"])) == 0:
		c.errorf(entry, `a placement needs "nodes", and "workers" or "labels"`)
	case !byLabels:
		groups = c.readNamed(s, f["workers"])
	case f["workers"] != nil:
		c.errorf(entry, `a placement that names its "workers" takes no "labels", "exclude" or "replicas"`)
	default:
		c.readLabels(s, f)
	}

	if at := f["command"]; at != nil {
		var err error
		s.Command, err = yamlfile.Command(at)
		if err != nil {
			c.errorf(at, "command: %v", err)
		}
	}
	c.addStages(s, groups, entry)
	first := c.Stages[len(c.Stages)-s.Parts]
	walks := []*Walk{nil}
	if !absent(f["walks"]) {
		walks = nil
		for _, item := range items(f["walks"]) {
			if w := c.walk(item); w != nil {
				walks = append(walks, w)
			}
		}
	}
	for _, item := range items(f["nodes"]) {
		name, known := c.names[item.Value]
		if !known {
			c.unknown(item, "there is no node", item.Value, c.Names)
			continue
		}
		for _, w := range walks {
			if other := claims[claim{name, w}]; other != nil {
				c.errorf(item, "node %q is placed already, on line %d", item.Value, c.places[other].Line)
			}
			claims[claim{name, w}] = first
		}
	}
}
