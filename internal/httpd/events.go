package httpd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/lobby"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// streamEvents serves server-sent events. A browser resumes by Last-Event-ID.
func streamEvents(cfg Config) http.HandlerFunc {
	connects := new(lobby.Tally)
	return func(w http.ResponseWriter, r *http.Request) {
		if from, _ := netip.ParseAddrPort(r.RemoteAddr); !maySubscribe(connects, from.Addr(), time.Now()) {
			w.Header().Set("Retry-After", "60")
			http.Error(w, fmt.Sprintf("an address may subscribe %d times a minute", maxConnects),
				http.StatusTooManyRequests)
			return
		}
		query := r.URL.Query()
		request := &wire.Subscribe{
			Cursor: cmp.Or(r.Header.Get("Last-Event-ID"), query.Get("cursor")),
			Follow: query.Get("follow") != "false", FromNow: query.Get("from") == "now",
		}
		w.Header().Set("Content-Type", "text/event-stream")
		w.Header().Set("Cache-Control", "no-store")
		control := http.NewResponseController(w)
		began := false
		_ = control.SetReadDeadline(time.Time{})
		_ = control.SetWriteDeadline(time.Time{})
		err := cfg.Events.Stream(r.Context(), r.RemoteAddr, request,
			func(ctx context.Context, batch []wire.Event) error {
				defer context.AfterFunc(ctx, func() { _ = control.SetWriteDeadline(time.Now()) })()
				began = true
				if _, err := w.Write(encodeEvents(batch)); err != nil {
					return err
				}
				return control.Flush()
			})
		switch {
		case err == nil || began:
		case errors.Is(err, wire.Invalid):
			http.Error(w, err.Error(), http.StatusBadRequest)
		default:
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}
}

func encodeEvents(batch []wire.Event) []byte {
	if len(batch) == 0 {
		return []byte(": keepalive\n\n")
	}
	var b bytes.Buffer
	for i := range batch {
		fmt.Fprintf(&b, "id: %s\ndata: ", batch[i].Cursor)
		_ = wire.WriteEvents(&b, batch[i:i+1]) // a buffer takes anything
		b.WriteByte('\n')
	}
	return b.Bytes()
}

const maxConnects = 10 // a minute, from one address

// maySubscribe counts a subscription, unless it is this host's.
func maySubscribe(connects *lobby.Tally, from netip.Addr, now time.Time) bool {
	return from.IsLoopback() || connects.Add(from.String(), 1, now) <= maxConnects
}
