package client

import (
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/shm"
)

// source is a worker whose arena this client maps: its own worker, with id
// zero, or a peer of that. All its fields are guarded by Client.mu.
type source struct {
	wire.Source
	pipe     *os.File // while it is open, the peer keeps what it lent our worker
	segments map[segmentKey]*mapping
	refs     int // the client's table, and each pass that is not released
}

type segmentKey struct {
	id       uint32
	writable bool
}

// mapping is a mapped segment. It lasts while its source lists it or anything
// reads or writes it.
type mapping struct {
	*shm.Mapping
	id   uint32
	refs int
}

func newSource(f *wire.Source, pipe *os.File) *source {
	return &source{Source: *f, pipe: pipe, segments: make(map[segmentKey]*mapping), refs: 1}
}

func (s *source) unref() {
	s.refs--
	if s.refs == 0 {
		s.closePipe()
	}
}

func (s *source) closePipe() {
	_ = s.pipe.Close() // a nil file only gives an error
	s.pipe = nil
}

func (s *source) unlist(key segmentKey) {
	if m := s.segments[key]; m != nil {
		delete(s.segments, key)
		m.unref()
	}
}

func (m *mapping) unref() {
	m.refs--
	if m.refs == 0 {
		_ = m.Close() // fails only for memory that is not mapped
	}
}

// mappings is the few segments that one pass or one write uses.
type mappings []*mapping

func (ms mappings) memory(id uint32) []byte {
	for _, m := range ms {
		if m.id == id {
			return m.Bytes()
		}
	}
	return nil
}

func (ms mappings) size(id uint32) int64 { return int64(len(ms.memory(id))) }

func (ms mappings) unref() {
	for _, m := range ms {
		m.unref()
	}
}

// use adds to ms the source's segments that places mention. The caller checks
// bounds, and so notices a segment that is missing.
func (s *source) use(ms mappings, places wire.Places, writable bool) mappings {
	var last uint32
	for i := range len(places) / wire.PlaceSize {
		id, _ := places.At(i)
		if id == last {
			continue
		}
		last = id
		if m := s.segments[segmentKey{id, writable}]; m != nil && ms.memory(id) == nil {
			m.refs++
			ms = append(ms, m)
		}
	}
	return ms
}

func (c *Client) addSource(f *wire.Source, files []*os.File) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil && len(files) == 1 && c.sources[f.ID] == nil {
		c.sources[f.ID] = newSource(f, files[0])
		return nil
	}
	sock.CloseFiles(files)
	if c.err != nil {
		return nil
	}
	return fmt.Errorf("worker %q was introduced twice, or without its pipe", f.Name)
}

func (c *Client) forgetSource(id uint64) {
	if s := c.sources[id]; s != nil && (id != 0 || c.err != nil) {
		delete(c.sources, id)
		for key := range s.segments {
			s.unlist(key)
		}
		s.unref()
	}
}

func (c *Client) addSegment(f *wire.Segment, files []*os.File) error {
	if len(files) != 1 {
		return fmt.Errorf("segment %d came without its file", f.ID)
	}
	// Populating a writable mapping is slow, so other calls go on meanwhile.
	mapped, err := shm.Map(files[0], f.Size, f.Writable)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.sources[f.Source]
	if s == nil || c.err != nil {
		return mapped.Close()
	}
	key := segmentKey{f.ID, f.Writable}
	s.unlist(key)
	s.segments[key] = &mapping{Mapping: mapped, id: f.ID, refs: 1}
	return nil
}

func (c *Client) retire(f *wire.Retire) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.sources[f.Source]; s != nil {
		s.unlist(segmentKey{f.ID, false})
		s.unlist(segmentKey{f.ID, true})
	}
}

// beginWrite keeps the socket open and the segments of places mapped, until
// endWrite.
func (c *Client) beginWrite(ms mappings, places wire.Places) (mappings, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return nil, c.err
	}
	c.home.refs++
	return c.sources[0].use(ms, places, true), nil
}

func (c *Client) endWrite(ms mappings) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ms.unref()
	c.home.unref()
}
