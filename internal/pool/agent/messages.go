// Package agent carries out, on a worker, what the pool's API asks of that worker. It also has the
// coordinator's side of the connection.
//
// A coordinator dials the worker's port with the pool's key, once for each request. It sends a Request as
// a line of JSON, and gets Replies in the same way. Tensors follow a line as the bytes of a safetensors file.
package agent

import (
	"bufio"
	"encoding/json"
	"io"
	"net"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// silence is how long a side may say nothing when it is its turn. A busy worker sends empty replies.
	silence = 10 * time.Second
	// transferSilence is the same for tensors, which move at the pace of the API's caller.
	transferSilence = time.Minute
	maxLine         = 2 * wire.MaxDescription
)

// Request has one of its pointers set.
type Request struct {
	// Life is that of the worker which is meant. Another life refuses the request as wire.Stale.
	Life string
	// Command, unless it is empty, makes a repeat of the request give the first one's answer.
	Command string `json:",omitempty"`

	Drain  *Drain  `json:",omitempty"`
	Reload *Reload `json:",omitempty"`
	Submit *Submit `json:",omitempty"`
	Cancel *Cancel `json:",omitempty"`
	Watch  *Watch  `json:",omitempty"`
	Fetch  *Result `json:",omitempty"`
	Drop   *Result `json:",omitempty"`
}

// Drain is answered with a wire.DrainReport, after which the worker exits.
type Drain struct{ Timeout time.Duration }

// Reload is answered with a wire.ReloadReport.
type Reload struct {
	Drain   bool
	Timeout time.Duration
}

// Submit has the fields of a client.Job. When the worker is Ready, the coordinator sends Size bytes of
// input, and then their digest as a line. The answer is Submitted.
type Submit struct {
	Channel, Graph           string
	Labels                   [][]string
	Exclude                  []string
	Timeout, MatchWait, Keep time.Duration
	Attempts                 int
	NoWait                   bool
	Run, Traceparent         string
	Weights                  []string
	Secrets                  map[string][]byte

	Size int64
}

// Submitted names a new job.
type Submitted struct {
	ID     string `json:"id"`
	Digest string `json:"digest,omitempty"` // of the input that the job has
}

// Cancel is for a job or a run. The answer is Cancelled.
type Cancel struct {
	Job, Run, Owner, Reason string
	Force                   bool
}

// Cancelled lists the jobs that a Cancel was about.
type Cancelled struct {
	Jobs []string `json:"jobs" doc:"Their ids. A job that was not forced may yet complete."`
}

// Watch asks for a job's News. With Follow, more come until the job has ended.
type Watch struct {
	Job    string
	Skip   int // lines of the log
	Follow bool
}

// News is a job's status, and the new lines of its log.
type News struct {
	Status wire.JobStatus `json:"status"`
	Lines  []wire.LogLine `json:"lines,omitempty"`
}

// Result is the key of a job's result.
type Result struct{ Key string }

// Reply is a worker's message. An empty one is its heartbeat.
type Reply struct {
	Ready bool  `json:",omitempty"` // for a job's input
	News  *News `json:",omitempty"`

	// Each of these is in the last reply.
	Error  *wire.Error     `json:",omitempty"`
	Answer json.RawMessage `json:",omitempty"`
	Size   int64           `json:",omitempty"` // of the result that follows

	Task *wire.JobStatus `json:",omitempty"` // with Submitted
}

// stream carries lines of JSON, and bytes between them. Each read and each write has a deadline.
type stream struct {
	conn   net.Conn
	reader *bufio.Reader
}

func newStream(conn net.Conn) *stream { return &stream{conn, bufio.NewReader(conn)} }

func (s *stream) Read(into []byte) (int, error) {
	_ = s.conn.SetReadDeadline(time.Now().Add(transferSilence))
	return s.reader.Read(into)
}

func (s *stream) Write(data []byte) (total int, _ error) {
	for len(data) > total {
		_ = s.conn.SetWriteDeadline(time.Now().Add(transferSilence))
		n, err := s.conn.Write(data[total:min(len(data), total+256<<10)])
		total += n
		if err != nil {
			return total, err
		}
	}
	return total, nil
}

func (s *stream) send(value any) error { return json.NewEncoder(s).Encode(value) }

func (s *stream) receive(value any) error {
	var line []byte
	for {
		_ = s.conn.SetReadDeadline(time.Now().Add(silence))
		part, err := s.reader.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case err == nil:
			return json.Unmarshal(line, value)
		case err == io.EOF:
			return io.ErrUnexpectedEOF
		case err != bufio.ErrBufferFull:
			return err
		case len(line) > maxLine:
			return bufio.ErrTooLong
		}
	}
}
