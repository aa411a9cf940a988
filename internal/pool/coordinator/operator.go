package coordinator

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// socketName is in the state folder, so whoever may read that is an operator.
const socketName = "coordinator.sock"

// Request is an operator's. With no field, it only asks for the status.
type Request struct {
	Create *TokenOptions
	Revoke string  // a token's id
	Jobs   *string // a job's id, or empty for all

	Settings map[string]string // changes of the shared settings
}

// TokenOptions describes a token to make.
type TokenOptions struct {
	TTL      time.Duration // zero for ever
	Uses     int
	Reusable bool
}

// Answer is the pool after a Request.
type Answer struct {
	Error  wire.Error
	Token  string
	Tokens []state.Grant
	Status Status
	Tasks  []state.Task
}

// Status is what `tensorferry cluster status --json` prints.
type Status struct {
	Index        uint64           `json:"index"`  // of the last event
	Leader       bool             `json:"leader"` // the coordinator that answers is
	Coordinators []string         `json:"coordinators"`
	Workers      []WorkerStatus   `json:"workers"`
	Instances    []InstanceStatus `json:"instances"`
	Runners      []state.Runner   `json:"runners"`
	Links        []*state.Edge    `json:"links"`
	Jobs         map[string]int   `json:"jobs"` // by state
	Warnings     []string         `json:"warnings"`
	Settings     state.Settings   `json:"settings"`
}

// InstanceStatus is a graph of the pool, without its text.
type InstanceStatus struct {
	state.Instance
	Unplaced []string `json:"unplaced,omitempty"` // the labels that too few workers match
}

// WorkerStatus is a member of the pool.
type WorkerStatus struct {
	state.Worker
	Profile *state.Profile `json:"profile,omitempty"`
	// Heartbeat is its latest, if it is connected to the coordinator that answers.
	Heartbeat *state.Beat    `json:"heartbeat,omitempty"`
	Settings  SettingsStatus `json:"settings"`
}

// Ask makes a request of the coordinator that has a state folder. It waits for one that is starting.
func Ask(ctx context.Context, state string, request Request, grace time.Duration) (*Answer, error) {
	conn, err := statedir.Dial(ctx, state, socketName, grace)
	if err != nil {
		return nil, fmt.Errorf("no coordinator is running with the state folder %s: %w", state, err)
	}
	lines := trust.NewLines(conn, 1<<30)
	defer lines.Close()
	defer context.AfterFunc(ctx, lines.Close)()
	answer := new(Answer)
	if err := lines.Exchange(request, etcdTimeout, answer, 3*etcdTimeout); err != nil {
		return nil, fmt.Errorf("the coordinator: %w", err)
	}
	return answer, answer.Error.Err()
}

func (c *Coordinator) serveOperator(ctx context.Context, conn net.Conn, admitted func() bool) {
	lines := trust.NewLines(conn, maxHello)
	var request Request
	if statedir.FromOwner(conn) && lines.Receive(&request, etcdTimeout) == nil && admitted() {
		_ = lines.Send(c.Do(ctx, request), etcdTimeout)
	}
}

// Do carries out an operator's request.
func (c *Coordinator) Do(ctx context.Context, request Request) (answer Answer) {
	secret := make([]byte, state.SecretSize)
	_, _ = rand.Read(secret)
	err := c.log.append(ctx, "operator at "+c.id, func(s *state.State) ([]state.Event, error) {
		options := request.Create
		if request.Revoke != "" {
			return s.Revoke(request.Revoke)
		} else if request.Settings != nil {
			return changeSettings(s, request.Settings)
		} else if options == nil {
			return nil, nil
		}
		grant := state.Grant{Role: state.RoleWorker, Uses: max(options.Uses, 1), Reusable: options.Reusable}
		grant.Hash, grant.ID = state.Hash(secret)
		if options.TTL > 0 {
			grant.Expires = time.Now().Add(options.TTL).UTC()
		}
		return []state.Event{state.TokenCreated{Grant: grant}}, nil
	})
	if err != nil {
		return Answer{Error: wire.AsError(err)}
	}
	s, _ := c.log.current()
	if request.Create != nil {
		answer.Token = (&state.Token{Secret: secret, PoolKey: c.poolKey, Coordinators: s.Addresses()}).Encode()
	}
	if request.Jobs != nil {
		answer.Tasks = append([]state.Task{}, s.Jobs(*request.Jobs)...)
	}
	answer.Status = c.describe(s)
	answer.Tokens = []state.Grant{}
	for _, grant := range sorted(s.Tokens) {
		shown := *grant
		shown.Hash = nil
		answer.Tokens = append(answer.Tokens, shown)
	}
	return answer
}

func (c *Coordinator) describe(s *state.State) Status {
	status := Status{
		Index: s.Index, Leader: c.leading.Load(), Coordinators: s.Addresses(), Links: sorted(s.Edges),
		Workers: []WorkerStatus{}, Instances: []InstanceStatus{}, Jobs: make(map[string]int),
		Runners: append([]state.Runner{}, slices.Concat(sorted(s.Runners)...)...), Warnings: []string{},
		Settings: describeSettings(s),
	}
	if warning, _ := c.warning.Load().(string); warning != "" {
		status.Warnings = []string{warning}
	}
	for _, task := range s.Tasks {
		status.Jobs[task.State]++
	}
	for _, w := range sorted(s.Workers) {
		shown := WorkerStatus{Worker: *w, Profile: s.Profiles[w.Name], Settings: describeSettingsOf(s, w)}
		if beat, ok := c.beats.Load(w.Session); ok {
			shown.Heartbeat = beat.(*state.Beat)
		}
		shown.Key, shown.Curve, shown.Session, shown.Via, shown.Life = nil, "", "", "", ""
		status.Workers = append(status.Workers, shown)
	}
	for _, instance := range sorted(s.Instances) {
		shown := InstanceStatus{*instance, instance.Unplaced(s.Workers)}
		shown.Source, shown.Prior = nil, slices.Clone(shown.Prior)
		for i := range shown.Prior {
			shown.Prior[i].Source = nil
		}
		status.Instances = append(status.Instances, shown)
	}
	return status
}

func sorted[V any](m map[string]V) []V {
	values := []V{}
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}
