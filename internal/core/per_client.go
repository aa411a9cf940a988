package core

// PerClient holds what a feature keeps for its clients, by session and then by the client's own id.
// A feature deletes a session's entry in ClientLeft, and adds nothing for one that is leaving.
type PerClient[T any] map[*Session]map[uint64]T

// Add records an item under a client's id.
func (p PerClient[T]) Add(s *Session, id uint64, item T) {
	if p[s] == nil {
		p[s] = make(map[uint64]T)
	}
	p[s][id] = item
}
