package shm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// ErrNoMemory means that the host or a memory cgroup has too little left.
var ErrNoMemory = errors.New("shm: not enough memory")

// margin is what a new segment must leave for the process's other needs.
const margin = 16 << 20

const (
	hostFix   = "free some memory or use a smaller arena"
	cgroupFix = "raise the limit (docker run --memory, a pod's resources.limits.memory, " +
		"systemd's MemoryMax and MemoryHigh) or use a smaller arena"
)

// A limit is one bound on the memory that this process may still commit.
type limit struct {
	total     int64
	left      int64
	name, fix string
}

// CheckHeadroom returns ErrNoMemory, with the sizes, if this process could not
// commit size more bytes now.
func CheckHeadroom(size int64) error { return checkHeadroom(os.DirFS("/"), size) }

// TotalMemory returns the memory of the host, or the limit of this process's cgroup if that is
// less, however much is in use. It reports false if it can read neither.
func TotalMemory() (int64, bool) { return totalMemory(os.DirFS("/")) }

// FreeMemory returns what this process could still commit, within the host's memory
// and its cgroups' limits. It reports false if it can read none of them.
func FreeMemory() (int64, bool) {
	left := tightestLimit(os.DirFS("/")).left
	if left == math.MaxInt64 {
		return 0, false
	}
	return max(left, 0), true
}

func totalMemory(root fs.FS) (int64, bool) {
	var totals []int64
	for _, l := range cgroupLimits(root) {
		totals = append(totals, l.total)
	}
	if kib, ok := field(readText(root, "/proc/meminfo"), "MemTotal:"); ok {
		totals = append(totals, kib<<10)
	}
	if len(totals) == 0 {
		return 0, false
	}
	return slices.Min(totals), true
}

// checkHeadroom fails if committing size bytes would exhaust the host or a
// cgroup, which the kernel answers by killing a process and not with an error.
// root is the file system's root.
func checkHeadroom(root fs.FS, size int64) error { return tightestLimit(root).admit(size) }

// tightestLimit ignores a limit that cannot be read.
func tightestLimit(root fs.FS) limit {
	limits := append(cgroupLimits(root), limit{left: math.MaxInt64})
	if kib, ok := field(readText(root, "/proc/meminfo"), "MemAvailable:"); ok {
		limits = append(limits, limit{left: kib << 10, name: "on the host (MemAvailable)", fix: hostFix})
	}
	return slices.MinFunc(limits, func(a, b limit) int { return cmp.Compare(a.left, b.left) })
}

func (l limit) admit(size int64) error {
	overhead := margin + size/512 // a page table entry is 8 bytes for 4 KiB
	if size <= l.left-overhead {
		return nil
	}
	return fmt.Errorf("%w: need %s for shared memory and %s to spare, but %s is left %s; %s", ErrNoMemory,
		byteCount(size), byteCount(overhead), byteCount(l.left), l.name, l.fix)
}

// A controller names the files of one version of the memory cgroup.
type controller struct {
	// Above the first limit the kernel kills. Above the second it throttles, and
	// without swap that never ends, since shared memory cannot be reclaimed.
	limits [2]string
	usage  string
	// cache lists the keys of memory.stat that count reclaimable page cache.
	// Shared memory is on the anonymous lists, so they leave it out.
	cache [2]string
}

var (
	cgroupV1 = controller{
		[2]string{"memory.limit_in_bytes"}, "memory.usage_in_bytes",
		[2]string{"total_active_file", "total_inactive_file"},
	}
	cgroupV2 = controller{
		[2]string{"memory.max", "memory.high"}, "memory.current",
		[2]string{"active_file", "inactive_file"},
	}
)

// cgroupLimits returns the limits of this process's memory cgroup and of every
// ancestor that is visible from here.
func cgroupLimits(root fs.FS) []limit {
	var limits []limit
	mounts := readText(root, "/proc/self/mountinfo")
	for line := range strings.Lines(readText(root, "/proc/self/cgroup")) {
		parts := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3) // id:controllers:path
		if len(parts) != 3 {
			continue
		}
		c := cgroupV2
		if hasOption(parts[1], "memory") {
			c = cgroupV1
		} else if parts[1] != "" {
			continue
		}
		for _, dir := range c.directories(mounts, parts[2]) {
			if l, ok := c.read(root, dir); ok {
				limits = append(limits, l)
			}
		}
	}
	return limits
}

// mountEscapes undoes the escaping of paths in mountinfo.
var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// directories lists where group and its ancestors are mounted. A container's
// mount often starts at its own group and not at the top of the hierarchy.
func (c controller) directories(mountinfo, group string) []string {
	if slices.Contains(strings.Split(group, "/"), "..") {
		return nil // the group lies outside this cgroup namespace
	}
	var dirs []string
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(line, " - ")
		mount, super := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(super) < 2 || !c.mountedAs(super[0], super[len(super)-1]) {
			continue
		}
		top, point := mountEscapes.Replace(mount[3]), mountEscapes.Replace(mount[4])
		below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(top, "/")+"/")
		if !ok {
			continue
		}
		for dir := path.Clean("/" + below); dir != "/"; dir = path.Dir(dir) {
			dirs = append(dirs, path.Join(point, dir))
		}
		dirs = append(dirs, point)
	}
	return dirs
}

func (c controller) mountedAs(fsType, options string) bool {
	if c == cgroupV2 {
		return fsType == "cgroup2"
	}
	return fsType == "cgroup" && hasOption(options, "memory")
}

// read returns the limit of the cgroup at dir, if it has one.
func (c controller) read(root fs.FS, dir string) (limit, bool) {
	var file string
	var most int64
	for _, name := range c.limits {
		bytes, ok := number(readText(root, path.Join(dir, name)))
		if ok && (file == "" || bytes < most) {
			file, most = path.Join(dir, name), bytes
		}
	}
	if file == "" {
		return limit{}, false
	}
	stat := readText(root, path.Join(dir, "memory.stat"))
	// Version 1 also tells of limits on ancestors that a container cannot see.
	if inherited, ok := field(stat, "hierarchical_memory_limit"); ok && inherited < most {
		most, file = inherited, "inherited by "+dir
	}
	used, _ := number(readText(root, path.Join(dir, c.usage)))
	for _, key := range c.cache {
		cached, _ := field(stat, key)
		used -= cached
	}
	name := fmt.Sprintf("of the cgroup's limit of %s (%s)", byteCount(most), file)
	return limit{total: most, left: most - max(used, 0), name: name, fix: cgroupFix}, true
}

// readText returns the file at an absolute path, or nothing if it is unreadable.
func readText(root fs.FS, name string) string {
	b, _ := fs.ReadFile(root, strings.TrimPrefix(name, "/"))
	return string(b)
}

// field returns the number that follows key at the start of a line.
func field(text, key string) (int64, bool) {
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == key {
			return number(words[1])
		}
	}
	return 0, false
}

func number(text string) (int64, bool) {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return n, err == nil
}

func hasOption(list, option string) bool {
	return slices.Contains(strings.Split(list, ","), option)
}
