package e2e

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

func TestAJobsTensorsStreamThroughTheCoordinator(t *testing.T) {
	const size = 64 << 20
	p := newPool(plainHost(t), anyPort, withAPI)
	a := p.join("a", "--arena", "256MiB")
	a.jobRunner("work 1")
	operator := p.as("operator")
	run := func(size int) {
		input, result := jobFile(t, 1, size, "")
		job := "/v1/jobs/" + fromJSON[madeByAPI](t, operator.call(202, "POST /v1/jobs?channel=work", input)).ID
		operator.call(200, "GET "+job, nil)
		p.write("out", []byte(operator.call(200, "GET "+job+"/result", nil)))
		p.requireTensors("out", result)
		operator.call(200, "DELETE "+job+"/result", nil)
		require.Contains(t, operator.call(404, "GET "+job+"/result", nil), "expired or been dropped")
	}
	run(kib)
	before := peakBytes(t, p.coordinator.pid())
	run(size)
	require.Less(t, peakBytes(t, p.coordinator.pid())-before, int64(size*3/4))
	awaitEmpty(a)
}

func TestABadJobIsRefusedAndLeavesNothing(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	operator := p.as("operator")
	const submit = "POST /v1/jobs?channel=work"
	input, _ := jobFile(t, 1, 600*kib, "fail")
	require.Contains(t, operator.call(503, submit, input[:100]), "no available worker")
	a := p.join("a")

	var npy bytes.Buffer
	require.NoError(t, tensor.WriteNPY(&npy, tensor.Tensor{DType: tensor.U8, Shape: []int64{1}, Data: []byte{1}}))
	for want, body := range map[string][]byte{"empty": nil, "truncated": input[:len(input)-1], "NumPy": npy.Bytes()} {
		require.Contains(t, operator.call(400, submit, body), want)
	}
	for want, query := range map[string]string{
		"either a channel or a graph": "&graph=g", "label": "&labels=a,,b", "not finite": "&deadline_seconds=NaN", "UTF-8": "&run=%FF",
		"run is empty": "&run=", "more than once": "&channel=other",
	} {
		require.Contains(t, operator.call(400, submit+query, nil), want)
	}
	require.Contains(t, operator.call(422, submit+"&lables=a", nil), "unknown query parameter")
	require.Contains(t, operator.call(400, submit, nil, "traceparent", "00"), "traceparent")
	require.NotContains(t, operator.call(400, submit, nil, "Tensorferry-Secrets", "A=%zz"), "zz")

	// Neither of these bodies ever comes.
	for size, want := range map[int64]int{1 << 40: http.StatusRequestEntityTooLarge, -1: http.StatusLengthRequired} {
		body, writer := io.Pipe()
		request := operator.request(submit, body, "Expect", "100-continue")
		request.ContentLength = size
		response, err := operator.http.Do(request)
		require.NoError(t, err)
		require.Equal(t, want, response.StatusCode)
		require.NoError(t, errors.Join(writer.Close(), response.Body.Close()))
	}

	body, writer := io.Pipe()
	request := operator.request(submit, body)
	request.ContentLength = int64(len(input))
	go func() { _, _ = operator.http.Do(request) }()
	_, err := writer.Write(input[:len(input)-1])
	require.NoError(t, err)
	spooled := func() bool { return strings.Contains(strings.Join(openFiles(a.pid()), " "), "tensorferry-input") }
	eventually(t, "the worker takes the input", func() (bool, any) { return spooled(), nil })
	require.Zero(t, a.status().Arena.UsedBytes, "a slow sender holds none of the arena")
	require.NoError(t, writer.Close())
	eventually(t, "the worker gives the input up", func() (bool, any) { return !spooled(), nil })
	require.Zero(t, jobsOf(a))

	a.jobRunner("work 1")
	id := fromJSON[madeByAPI](t, operator.call(202, submit, input)).ID
	require.Contains(t, operator.call(409, "GET /v1/jobs/"+id+"/result", nil), "as asked")
	awaitEmpty(a)
}
