package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
)

// A pass with metadata is not measured. It asks the consumer for one of these.
const (
	checksumKey = "checksum" // fail the pass unless it has this checksum
	keepKey     = "keep"     // from now on, keep the views of this many passes
	reportKey   = "report"   // print when each pass since the last report came
)

// Consume is the consumer process of Run and Demo, which start it as
// `tensorferry bench consumer WORKER CHANNEL`. It ends with ctx or its worker.
func Consume(ctx context.Context, worker, channel string) error {
	conn, err := client.Dialer{Name: "consumer", Wait: startPatience}.Dial(ctx, worker)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var state consumption
	for err == nil {
		var pass *client.Pass
		if pass, err = conn.Recv(context.Background(), channel); err == nil {
			err = state.take(pass)
		}
	}
	if errors.Is(err, client.ErrClosed) {
		return nil
	}
	return err
}

type consumption struct {
	keep     int
	kept     []*client.Pass
	received []int64
	sum      byte // of the bytes touched, so that reading them is not optimised away
}

func (c *consumption) take(pass *client.Pass) error {
	if metadata := pass.Metadata(); metadata != nil {
		return errors.Join(c.obey(pass, metadata), pass.Close())
	}
	page, sum := os.Getpagesize(), c.sum
	for i := range pass.Len() {
		data := pass.At(i).Data
		for at := 0; at < len(data); at += page {
			sum += data[at]
		}
	}
	c.sum, c.received = sum, append(c.received, time.Now().UnixNano())
	if c.keep == 0 {
		return pass.Close()
	}
	c.kept = append(c.kept, pass)
	return errors.Join(pass.Finish(), c.trim())
}

func (c *consumption) trim() (err error) {
	for ; len(c.kept) > c.keep; c.kept = c.kept[1:] {
		err = errors.Join(err, c.kept[0].Release())
	}
	return err
}

func (c *consumption) obey(pass *client.Pass, metadata map[string]string) (err error) {
	if want, ok := metadata[checksumKey]; ok {
		if got := checksum(pass.Tensors(), nil); got != want {
			return pass.Fail(fmt.Sprintf("its checksum is %s, not %s", got, want))
		}
	}
	if keep, ok := metadata[keepKey]; ok {
		c.keep, err = strconv.Atoi(keep)
		return errors.Join(err, c.trim())
	}
	if _, ok := metadata[reportKey]; ok {
		// Finish first: the producer reads the report only then.
		err = errors.Join(pass.Finish(), json.NewEncoder(os.Stdout).Encode(c.received))
		c.received = c.received[:0]
	}
	return err
}

// consumer is the producer's end of a consumer process.
type consumer struct {
	pid     int
	reports *json.Decoder
}

func newConsumer(pid int, stdout io.Reader) *consumer {
	return &consumer{pid, json.NewDecoder(stdout)}
}

func (c *consumer) report() (received []int64, err error) {
	err = c.reports.Decode(&received)
	return received, err
}
