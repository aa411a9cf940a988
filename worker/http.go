package worker

import (
	"github.com/tensorferry/tensorferry/internal/httpd"
	"github.com/tensorferry/tensorferry/worker/internal/boot"
)

// serveHTTP starts early in boot, so that probes can tell booting from dead.
func (w *Worker) serveHTTP(config Config) *Fault {
	if config.HTTP == "" {
		return nil
	}
	server, err := httpd.Listen(httpd.Config{
		Addr: config.HTTP, Pprof: config.Pprof, Status: w.status, Events: w.events, Log: w.log,
	})
	if err != nil {
		return newFault(boot.TransportEndpoint, err, "give --http a free port on an address of this host")
	}
	w.http.Store(server)
	return nil
}
