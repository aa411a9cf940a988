package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// clientVariable makes the test binary a client of the worker that it names.
const clientVariable = "TENSORFERRY_TEST_CLIENT"

// clientProcess is a client in a process of its own, which a test can kill or stop.
// Status calls it "client child". It takes one order a line:
//
//	recv CHANNEL   receive a pass, and keep it
//	verify         check the bytes of all that it keeps
//	finish         finish them
//	release        release them
//	send TO SIZE   send a pass
//	flood TO SIZE  answer, and then send passes for ever
//	count CHANNEL N answer, and then check that N serial tensors come
//	reserve - SIZE reserve a tensor, and write half of it
type clientProcess struct {
	*process
	orders io.Writer
	given  int
}

func (w *worker) clientProcess() *clientProcess {
	w.t.Helper()
	cmd := w.host.program(self(w.t))
	cmd.Env = append(cmd.Env, clientVariable+"="+w.name)
	orders, err := cmd.StdinPipe()
	require.NoError(w.t, err)
	return &clientProcess{process: launch(w.t, cmd), orders: orders}
}

// do gives an order, and waits until it has been carried out.
func (p *clientProcess) do(order ...any) *clientProcess {
	p.t.Helper()
	_, err := fmt.Fprintln(p.orders, order...)
	require.NoError(p.t, err)
	p.given++
	eventually(p.t, fmt.Sprint("the client process has done ", order), func() (bool, any) {
		require.Empty(p.t, p.stderr.String())
		return strings.Count(p.stdout.String(), "\n") == p.given, nil
	})
	return p
}

// runClient is the main function of a client process.
func runClient(worker string) int {
	c, err := client.Dialer{Name: "child"}.Dial(context.Background(), worker)
	state := clientState{c: c}
	for orders := bufio.NewScanner(os.Stdin); err == nil && orders.Scan(); {
		words := append(strings.Fields(orders.Text()), "", "")
		size, _ := strconv.Atoi(words[2])
		err = state.carryOut(context.Background(), words[0], words[1], size)
		if err == nil {
			fmt.Println("done")
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

type clientState struct {
	c      *client.Client
	passes []*client.Pass
}

func (s *clientState) carryOut(ctx context.Context, verb, place string, size int) error {
	switch verb {
	case "recv":
		p, err := s.c.Recv(ctx, place)
		s.passes = append(s.passes, p)
		return err
	case "verify":
		return s.each(verify)
	case "finish":
		return s.each((*client.Pass).Finish)
	case "release":
		return s.each(func(p *client.Pass) error { return p.Release() })
	case "send":
		return s.c.Send(ctx, message(place, 0, size))
	case "flood":
		fmt.Println("flooding")
		for number := 0; ; number++ {
			if err := s.c.Send(ctx, message(place, number, size)); err != nil {
				return err
			}
		}
	case "count":
		fmt.Println("counting")
		return countSerials(ctx, s.c, place, size)
	case "reserve":
		tensors := message("", 0, size).Tensors
		r, err := s.c.Reserve(ctx, tensors...)
		if err == nil {
			copy(r.Tensors[0].Data, tensors[0].Data[:size/2])
		}
		return err
	}
	return fmt.Errorf("unknown order %q", verb)
}

func (s *clientState) each(f func(*client.Pass) error) (err error) {
	for _, p := range s.passes {
		err = errors.Join(err, f(p))
	}
	return err
}
