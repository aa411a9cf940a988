package httpd

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"strconv"
	"time"
)

// These handlers stand in for net/http/pprof. Importing that would put profiles
// on the http.DefaultServeMux of every program that embeds a worker.

const maxProfileSeconds = 600

func listProfiles(w http.ResponseWriter, _ *http.Request) {
	names := "profile\ntrace\n"
	for _, profile := range pprof.Profiles() {
		names += profile.Name() + "\n"
	}
	_, _ = io.WriteString(w, names)
}

func serveProfile(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("name")
	switch profile := pprof.Lookup(name); {
	case name == "profile":
		record(w, r, "30", pprof.StartCPUProfile, pprof.StopCPUProfile)
	case name == "trace":
		record(w, r, "1", trace.Start, trace.Stop)
	case profile == nil:
		http.NotFound(w, r)
	default:
		if r.FormValue("gc") == "1" {
			runtime.GC()
		}
		debug, _ := strconv.Atoi(r.FormValue("debug"))
		_ = profile.WriteTo(w, debug)
	}
}

// record serves a profile that takes time.
func record(w http.ResponseWriter, r *http.Request, defaultSeconds string, start func(io.Writer) error, stop func()) {
	seconds, err := strconv.Atoi(cmp.Or(r.FormValue("seconds"), defaultSeconds))
	if err != nil || seconds < 1 || seconds > maxProfileSeconds {
		http.Error(w, fmt.Sprintf("seconds must be a whole number from 1 to %d", maxProfileSeconds),
			http.StatusBadRequest)
		return
	}
	length := time.Duration(seconds) * time.Second
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(length + ioTimeout))
	w.Header().Set("Content-Type", "application/octet-stream")
	if err := start(w); err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	defer stop()
	select {
	case <-time.After(length):
	case <-r.Context().Done():
	}
}
