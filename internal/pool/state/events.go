package state

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/label"
)

const remembered = 256 // ids

// Event is a change of the state. Its type's name is its kind in the log, and never changes.
type Event interface {
	apply(s *State)
}

// kinds registers every event.
var kinds = func(events ...Event) map[string]reflect.Type {
	kinds := make(map[string]reflect.Type)
	for _, e := range events {
		kinds[reflect.TypeOf(e).Name()] = reflect.TypeOf(e)
	}
	return kinds
}(
	FormatRaised{}, SettingsChanged{}, SettingsReported{},
	CoordinatorAnnounced{}, CoordinatorRetired{}, TokenCreated{}, TokenRevoked{},
	WorkerJoined{}, WorkerConnected{}, WorkerStateChanged{}, WorkerRemoved{},
	InstanceCreated{}, InstanceActivated{}, InstanceDeactivated{}, InstanceDeleted{},
	RunnersUpdated{}, EdgeSet{}, EdgeDeleted{}, ProfileUpdated{},
	PostsUpdated{}, InstanceReplaced{}, InstanceTookOver{}, InstanceFellShort{},
	TasksCreated{}, TasksUpdated{}, TasksDeleted{}, TasksPreparing{}, TasksPrepared{},
	CommandAccepted{}, CommandAnswered{},
)

// Record is an event as the log has it.
type Record struct {
	Index  uint64          `json:"index"`
	ID     string          `json:"id"`
	Origin string          `json:"origin"` // who caused it, as the coordinator has verified
	Time   time.Time       `json:"time"`
	Kind   string          `json:"kind"`
	Data   json.RawMessage `json:"data"`
}

// NewRecord encodes an event.
func NewRecord(index uint64, id, origin string, now time.Time, e Event) (Record, error) {
	data, err := json.Marshal(e)
	return Record{index, id, origin, now.UTC(), reflect.TypeOf(e).Name(), data}, err
}

// Event decodes a record.
func (r *Record) Event() (Event, error) {
	kind := kinds[r.Kind]
	if kind == nil {
		return nil, fmt.Errorf("event %d is of the kind %q, which this tensorferry does not know", r.Index, r.Kind)
	}
	e := reflect.New(kind)
	if err := json.Unmarshal(r.Data, e.Interface()); err != nil {
		return nil, fmt.Errorf("event %d: %w", r.Index, err)
	}
	if raised, ok := e.Interface().(*FormatRaised); ok {
		return *raised, CheckFormat(raised.Version)
	}
	return e.Elem().Interface().(Event), nil
}

// Apply returns the state after the next records. Many at once cost less than each by itself.
func (s *State) Apply(records ...*Record) (*State, error) {
	if len(records) == 0 {
		return s, nil
	}
	next := *s
	for _, r := range records {
		if r.Index != next.Index+1 {
			return nil, fmt.Errorf("event %d does not follow event %d", r.Index, next.Index)
		}
		e, err := r.Event()
		if err != nil {
			return nil, err
		}
		next.Index = r.Index
		if !slices.Contains(next.Recent, r.ID) {
			next.Recent = slices.Concat(next.Recent[max(len(next.Recent)+1-remembered, 0):], []string{r.ID})
			e.apply(&next)
		}
	}
	next.ownsTasks = false
	return &next, nil
}

// CoordinatorAnnounced gives a coordinator's address.
type CoordinatorAnnounced struct{ ID, Address string }

func (e CoordinatorAnnounced) apply(s *State) {
	others := without(s.Coordinators, func(_, address string) bool { return address == e.Address })
	s.Coordinators = with(others, e.ID, e.Address)
}

// CoordinatorRetired forgets a coordinator, until it announces itself again.
type CoordinatorRetired struct{ ID string }

func (e CoordinatorRetired) apply(s *State) { s.Coordinators = except(s.Coordinators, e.ID) }

// TokenCreated adds a token.
type TokenCreated struct{ Grant Grant }

func (e TokenCreated) apply(s *State) { s.Tokens = with(s.Tokens, e.Grant.ID, &e.Grant) }

// TokenRevoked ends a token, and the membership of the workers that it admitted.
type TokenRevoked struct{ ID string }

func (e TokenRevoked) apply(s *State) {
	s.Tokens = changed(s.Tokens, e.ID, func(g *Grant) { g.Revoked = true })
	s.Workers = without(s.Workers, func(_ string, w *Worker) bool { return w.Token == e.ID })
}

// WorkerJoined gives a name to the holder of some keys, and uses a token.
type WorkerJoined struct {
	Name, Token, Curve string
	Key                []byte
}

func (e WorkerJoined) apply(s *State) {
	s.Tokens = changed(s.Tokens, e.Token, func(g *Grant) { g.Used++ })
	s.Workers = with(s.Workers, e.Name, &Worker{Name: e.Name, State: Left, Key: e.Key, Curve: e.Curve, Token: e.Token})
}

// WorkerConnected begins a worker's session with a coordinator.
type WorkerConnected struct {
	Name, Session, Via, Address, Software string
	Labels                                []string
	Life                                  string `json:",omitempty"`
	Protocol                              int    `json:",omitempty"`
}

func (e WorkerConnected) apply(s *State) {
	s.Workers = changed(s.Workers, e.Name, func(w *Worker) {
		w.State, w.Session, w.Via, w.Life = Available, e.Session, e.Via, e.Life
		w.Address, w.Software, w.Labels = e.Address, e.Software, e.Labels
		w.Protocol = e.Protocol
	})
}

// PostsUpdated replaces a worker's labels, and the places that it has for nodes.
type PostsUpdated struct {
	Worker string
	Labels []string
	Posts  []label.Post
}

func (e PostsUpdated) apply(s *State) {
	s.Workers = changed(s.Workers, e.Worker, func(w *Worker) { w.Labels, w.Posts = e.Labels, e.Posts })
}

// WorkerStateChanged says that a worker drains, has left or is lost. It is void
// if the worker has a newer session.
type WorkerStateChanged struct{ Name, Session, State string }

func (e WorkerStateChanged) apply(s *State) {
	s.Workers = changed(s.Workers, e.Name, func(w *Worker) {
		if w.Session == e.Session {
			w.State = e.State
		}
	})
}

// WorkerRemoved forgets what was reported by or about a worker that is gone. It may still rejoin.
type WorkerRemoved struct{ Name string }

func (e WorkerRemoved) apply(s *State) {
	if profile := s.Profiles[e.Name]; profile != nil && profile.MemoryID != s.Memories[e.Name] {
		s.Memories = with(s.Memories, e.Name, profile.MemoryID)
	}
	s.Runners, s.Profiles = except(s.Runners, e.Name), except(s.Profiles, e.Name)
	s.Edges = without(s.Edges, func(_ string, edge *Edge) bool { return edge.From == e.Name || edge.To == e.Name })
}

// InstanceCreated adds a graph, which waits for its workers.
type InstanceCreated struct{ Instance Instance }

func (e InstanceCreated) apply(s *State) {
	s.Instances = with(s.Instances, e.Instance.Name, &e.Instance)
}

// InstanceReplaced gives a graph a new text or a new placement, which waits for its workers.
type InstanceReplaced struct{ Instance Instance }

func (e InstanceReplaced) apply(s *State) {
	s.Instances = changed(s.Instances, e.Instance.Name, func(i *Instance) {
		prior := slices.DeleteFunc(i.Generations(), func(old Instance) bool { return !old.Deployed })
		if len(prior) > 2 { // those between have been given up
			prior = slices.Delete(prior, 1, len(prior)-1)
		}
		origin := i.First()
		*i = e.Instance
		i.Origin, i.Prior = origin, append([]Instance(nil), prior...)
	})
}

// InstanceTookOver says that an instance takes requests, so that a worker that starts needs none before it.
type InstanceTookOver struct {
	Name string
	ID   uint64
}

func (e InstanceTookOver) apply(s *State) {
	s.Instances = changed(s.Instances, e.Name, func(i *Instance) {
		left := slices.DeleteFunc(slices.Clone(i.Prior), func(old Instance) bool { return old.ID < e.ID })
		i.Prior = append([]Instance(nil), left...)
	})
}

// InstanceFellShort says how much memory a graph now lacks, if any.
type InstanceFellShort struct{ Name, Shortfall string }

func (e InstanceFellShort) apply(s *State) {
	s.Instances = changed(s.Instances, e.Name, func(i *Instance) { i.Shortfall = e.Shortfall })
}

// InstanceActivated says that a graph's workers have all been ready for a stable window.
type InstanceActivated struct{ Name string }

func (e InstanceActivated) apply(s *State) {
	s.Instances = changed(s.Instances, e.Name, func(i *Instance) { i.Active, i.Deployed = true, true })
}

// InstanceDeactivated says that one of them is not.
type InstanceDeactivated struct{ Name string }

func (e InstanceDeactivated) apply(s *State) {
	s.Instances = changed(s.Instances, e.Name, func(i *Instance) { i.Active = false })
}

// InstanceDeleted removes a graph.
type InstanceDeleted struct{ Name string }

func (e InstanceDeleted) apply(s *State) { s.Instances = except(s.Instances, e.Name) }

// RunnersUpdated replaces the status of a worker's runners.
type RunnersUpdated struct {
	Worker  string
	Runners []Runner
}

func (e RunnersUpdated) apply(s *State) { s.Runners = with(s.Runners, e.Worker, e.Runners) }

// EdgeSet creates an edge, or replaces it whole.
type EdgeSet struct{ Edge Edge }

func (e EdgeSet) apply(s *State) { s.Edges = with(s.Edges, edgeKey(e.Edge.From, e.Edge.To), &e.Edge) }

// EdgeDeleted removes an edge.
type EdgeDeleted struct{ From, To string }

func (e EdgeDeleted) apply(s *State) { s.Edges = except(s.Edges, edgeKey(e.From, e.To)) }

// ProfileUpdated replaces a worker's profile.
type ProfileUpdated struct {
	Worker  string
	Profile Profile
}

func (e ProfileUpdated) apply(s *State) { s.Profiles = with(s.Profiles, e.Worker, &e.Profile) }
