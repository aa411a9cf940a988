package soak

import (
	"fmt"
	"os"
	"strings"
)

func sample(pid int) (s Sample, _ error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return s, err
	}
	_, line, _ := strings.Cut(string(status), "RssAnon:")
	if _, err := fmt.Sscan(line, &s.MemoryBytes); err != nil {
		return s, fmt.Errorf("the memory of process %d: %w", pid, err)
	}
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	return Sample{MemoryBytes: s.MemoryBytes << 10, OpenFiles: int64(len(files))}, err
}

// segment is a mapped file, by its device and inode.
type segment [2]string

type mapping struct {
	segment
	size     int64
	writable bool
}

// sharedMappings returns the segments and spill files that a process maps.
func sharedMappings(pid int) (mappings []mapping, _ error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	for line := range strings.Lines(string(maps)) {
		var m mapping
		var from, to uint64
		var mode, offset string
		if _, err := fmt.Sscanf(line, "%x-%x %s %s %s %s", &from, &to, &mode, &offset, &m.segment[0], &m.segment[1]); err != nil {
			return nil, fmt.Errorf("the mappings of process %d: %w", pid, err)
		}
		if strings.HasSuffix(mode, "s") && strings.HasSuffix(line, "(deleted)\n") {
			m.size, m.writable = int64(to-from), strings.Contains(mode, "w")
			mappings = append(mappings, m)
		}
	}
	return mappings, err
}
