package shm

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/mempolicy.h.
const (
	mpolPreferred = 1
	mpolNode      = 1 << 0
	mpolAddress   = 1 << 1
)

// maxNodes is the most NUMA nodes that Linux can be built for.
const maxNodes = 1024

// prefer asks for b's future pages on a node. It is only advice: containers
// often forbid the call, and a full node overflows to the others.
func prefer(b []byte, node int) {
	if node < 0 || node >= maxNodes {
		return
	}
	var mask [maxNodes / 64]uint64
	mask[node/64] = 1 << (node % 64)
	// The kernel reads one bit less than it is told.
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		mpolPreferred, uintptr(unsafe.Pointer(&mask)), maxNodes+1, 0)
}

// Node returns the NUMA node that has most of a sample of the segment's pages,
// or -1 if the kernel does not tell. It touches those pages, so do not call it
// after Punch.
func (s *Segment) Node() int {
	const samples = 16
	b, votes, best := s.Bytes(), make(map[int32]int), int32(-1)
	for at := 0; at < len(b); at += len(b)/samples + 1 {
		var node int32
		_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&node)), 0, 0,
			uintptr(unsafe.Pointer(&b[at])), mpolNode|mpolAddress, 0)
		if errno != 0 {
			return -1
		}
		votes[node]++
		if votes[node] > votes[best] {
			best = node
		}
	}
	return int(best)
}

// ConfineTo keeps all of this process's threads, and those that it starts later,
// on the CPUs of a NUMA node that it may use now. If there are none it changes
// nothing and says so. A negative node is no request.
func ConfineTo(node int) error {
	if node < 0 {
		return nil
	}
	list, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/node/node%d/cpulist", node))
	if err == nil {
		err = confine(strings.TrimSpace(string(list)))
	}
	if err != nil {
		return fmt.Errorf("shm: keep to the CPUs of NUMA node %d: %w", node, err)
	}
	return nil
}

// confine takes a list of CPUs such as "0-3,8".
func confine(list string) error {
	var allowed, chosen unix.CPUSet
	if err := unix.SchedGetaffinity(os.Getpid(), &allowed); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	for span := range strings.SplitSeq(list, ",") {
		var first, last int
		switch n, _ := fmt.Sscanf(span, "%d-%d", &first, &last); n {
		case 0:
			continue
		case 1:
			last = first
		}
		for cpu := first; cpu <= last; cpu++ {
			if allowed.IsSet(cpu) {
				chosen.Set(cpu)
			}
		}
	}
	if chosen.Count() == 0 {
		return fmt.Errorf("this process may use none of them (%q)", list)
	}

	// A thread inherits its parent's CPUs, so go on until a round finds no new one.
	seen := make(map[int]bool)
	for before := -1; before < len(seen); {
		before = len(seen)
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, err := strconv.Atoi(thread.Name())
			if err != nil || seen[id] {
				continue
			}
			seen[id] = true
			if err := unix.SchedSetaffinity(id, &chosen); err != nil && !errors.Is(err, unix.ESRCH) {
				return os.NewSyscallError("sched_setaffinity", err)
			}
		}
	}
	return nil
}
