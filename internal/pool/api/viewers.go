package api

import (
	"fmt"
	"sync"

	"github.com/danielgtaylor/huma/v2"
)

// maxViewerConnections keeps one viewer's token from using up the files and the memory that the workers' sessions need.
const maxViewerConnections = 128

// viewerConnections counts the open connections of each viewer's token. It is safe for concurrent use.
type viewerConnections struct {
	mu      sync.Mutex
	tokenOf map[*connection]string
	counts  map[string]int
}

// add counts a connection for the first viewer's token that it shows, unless that token has too many.
func (v *viewerConnections) add(conn *connection, token string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case v.tokenOf[conn] != "":
		return nil
	case v.counts[token] >= maxViewerConnections:
		return huma.Error429TooManyRequests(fmt.Sprintf(
			"%s has %d connections to this coordinator, which is a viewer's limit", token, maxViewerConnections))
	case v.counts == nil:
		v.tokenOf = make(map[*connection]string)
		v.counts = make(map[string]int)
	}
	v.tokenOf[conn] = token
	v.counts[token]++
	return nil
}

// remove forgets a connection that has been closed.
func (v *viewerConnections) remove(conn *connection) {
	v.mu.Lock()
	defer v.mu.Unlock()
	token := v.tokenOf[conn]
	delete(v.tokenOf, conn)
	if v.counts[token] > 1 {
		v.counts[token]--
	} else {
		delete(v.counts, token)
	}
}
