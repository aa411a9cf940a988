package api

import (
	"io"
	"net/http"
	"slices"
	"time"
)

const (
	// stallTimeout is how long a caller may send or read nothing of a body. A whole body has no time limit.
	stallTimeout = 30 * time.Second
	// farewellTimeout is how long a request that has been ended has to say why, before its connection is closed.
	farewellTimeout = time.Second

	writeStep = 256 << 10
)

// limitStalls gives each read and each write of a request a deadline of its own.
func limitStalls(w http.ResponseWriter, r *http.Request) (http.ResponseWriter, *http.Request) {
	control := http.NewResponseController(w)
	limited := *r
	limited.Body = timedBody{r.Body, control}
	return timedWriter{w, control}, &limited
}

type timedBody struct {
	io.ReadCloser
	control *http.ResponseController
}

func (b timedBody) Read(into []byte) (int, error) {
	deadline := time.Now().Add(stallTimeout)
	_ = b.control.SetWriteDeadline(deadline) // the first read may send "100 Continue"
	_ = b.control.SetReadDeadline(deadline)
	n, err := b.ReadCloser.Read(into)
	if err == io.EOF {
		_ = b.control.SetReadDeadline(time.Time{}) // the server now waits for the caller to hang up
	}
	return n, err
}

type timedWriter struct {
	http.ResponseWriter
	control *http.ResponseController
}

func (w timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w timedWriter) WriteHeader(status int) {
	_ = w.control.SetWriteDeadline(time.Now().Add(stallTimeout))
	w.ResponseWriter.WriteHeader(status)
}

func (w timedWriter) Write(data []byte) (total int, _ error) {
	for part := range slices.Chunk(data, writeStep) {
		_ = w.control.SetWriteDeadline(time.Now().Add(stallTimeout))
		n, err := w.ResponseWriter.Write(part)
		total += n
		if err != nil {
			return total, err
		}
	}
	return total, nil
}
