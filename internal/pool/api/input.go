package api

import (
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// inputWriter makes the body of a job from its tensors, as often as the request is sent.
type inputWriter struct {
	job      *client.Job
	progress func()

	pipe    *io.PipeReader
	writing sync.WaitGroup
	failure error // of reading the tensors
}

func (w *inputWriter) open() io.ReadCloser {
	_ = w.close()
	reader, writer := io.Pipe()
	w.pipe = reader
	w.writing.Go(func() {
		out := &heldWriter{to: writer, progress: w.progress}
		err := tensor.WriteSafetensors(out, w.job.Tensors, w.job.Metadata)
		if err == nil {
			err = out.flush()
		}
		if !errors.Is(err, io.ErrClosedPipe) {
			w.failure = err
		}
		_ = writer.CloseWithError(err)
	})
	return reader
}

// close returns once the tensors are no longer read.
func (w *inputWriter) close() error {
	if w.pipe != nil {
		_ = w.pipe.Close()
	}
	w.writing.Wait()
	return w.failure
}

// heldWriter copies what it is given, so that only the writer's goroutine touches a mapped file. It holds
// the last part back until flush, so a file that turns out to have changed never makes a whole body.
type heldWriter struct {
	to       io.Writer
	progress func()
	held     []byte
}

func (w *heldWriter) Write(data []byte) (int, error) {
	for part := range slices.Chunk(data, copyStep) {
		if err := w.flush(); err != nil {
			return 0, err
		}
		w.held = append(w.held[:0], part...)
	}
	return len(data), nil
}

func (w *heldWriter) flush() error {
	if len(w.held) == 0 {
		return nil
	}
	_, err := w.to.Write(w.held)
	w.progress()
	return err
}
