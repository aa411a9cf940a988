package native_test

import (
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/native/fake"
)

func TestTheExampleMovesBytesOnAGPU(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	var said strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&said)
	Example()
	require.Contains(t, said.String(), `gave back "tensorferry"`)
}
