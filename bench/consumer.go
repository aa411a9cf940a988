package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
)

// A pass with metadata is not measured. It asks the consumer for one of these.
const (
	checksumKey = "checksum" // fail the pass unless it has this checksum
	keepKey     = "keep"     // from now on, keep the views of this many passes
	manyKey     = "many"     // from now on, receive up to this many at a time
	reportKey   = "report"   // print when each pass since the last report came
)

// Serve is the other processes of Run and Demo, which start them as
// `tensorferry bench role ARGS...`, and kill them.
func Serve(ctx context.Context, args []string) error {
	switch {
	case len(args) == 3 && args[0] == "consumer":
		return consume(ctx, args[1], args[2])
	case len(args) == 2 && args[0] == "echo-unix":
		return echoUnix(args[1])
	case len(args) == 2 && args[0] == "echo-zmq":
		return echoZeroMQ(args[1])
	}
	return fmt.Errorf("there is no role %q", args)
}

func consume(ctx context.Context, worker, channel string) error {
	conn, err := client.Dialer{Name: "consumer", Wait: startTimeout}.Dial(ctx, worker)
	state := consumerState{many: 1}
	for err == nil {
		var passes []*client.Pass
		passes, err = conn.RecvMany(context.Background(), channel, state.many)
		if err == nil {
			err = state.take(passes)
		}
	}
	return err
}

type consumerState struct {
	keep, many int
	kept       []*client.Pass
	received   []int64
	sum        byte // of the bytes touched, so that reading them is not optimised away
}

func (c *consumerState) take(passes []*client.Pass) error {
	if metadata := passes[0].Metadata(); metadata != nil {
		return errors.Join(c.handleCommand(passes[0], metadata), passes[0].Close())
	}
	for _, pass := range passes {
		c.touch(pass)
	}
	if c.many == 1 {
		c.received = append(c.received, time.Now().UnixNano())
	}
	if c.keep == 0 {
		return client.CloseAll(passes)
	}
	c.kept = append(c.kept, passes[0])
	return errors.Join(passes[0].Finish(), c.trim())
}

// touch reads a byte of each page.
func (c *consumerState) touch(pass *client.Pass) {
	page, sum := os.Getpagesize(), c.sum
	for i := range pass.Len() {
		data := pass.At(i).Data
		for at := 0; at < len(data); at += page {
			sum += data[at]
		}
	}
	c.sum = sum
}

func (c *consumerState) trim() (err error) {
	for ; len(c.kept) > c.keep; c.kept = c.kept[1:] {
		err = errors.Join(err, c.kept[0].Release())
	}
	return err
}

func (c *consumerState) handleCommand(pass *client.Pass, metadata map[string]string) (err error) {
	if want, ok := metadata[checksumKey]; ok {
		if got := checksum(pass.Tensors(), nil); got != want {
			return pass.Fail(fmt.Sprintf("its checksum is %s, not %s", got, want))
		}
	}
	if keep, ok := metadata[keepKey]; ok {
		c.keep, err = strconv.Atoi(keep)
		return errors.Join(err, c.trim())
	}
	if many, ok := metadata[manyKey]; ok {
		c.many, err = strconv.Atoi(many)
	}
	if _, ok := metadata[reportKey]; ok {
		// Finish first: the producer reads the report only then.
		err = errors.Join(pass.Finish(), json.NewEncoder(os.Stdout).Encode(c.received))
		c.received = c.received[:0]
	}
	return err
}

// startConsumer starts the process that receives what p sends.
func (p *channelPath) startConsumer(dir, worker string) error {
	reports, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	p.onClose(reports.Close)
	p.reports = json.NewDecoder(reports)
	p.pid, err = p.start(dir, stdout, "bench", "role", "consumer", worker, p.label)
	return errors.Join(err, stdout.Close())
}
