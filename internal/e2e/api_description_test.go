package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// schemathesisConfig gives some routes names that exist, so that their answers are checked too.
// With its seed, every run makes the same requests.
const schemathesisConfig = `
seed = 1
base-url = %q
headers = { Authorization = "Bearer %s" }
tls-verify = "state/api-ca.pem"
request-timeout = 60
suppress-health-check = ["all"]
generation = { deterministic = true, max-examples = %d }
phases.stateful.enabled = false

[checks]
# No schema can say which bytes are a graph file, or which names a pool has.
positive_data_acceptance.enabled = false

[[operations]]
include-operation-id = "streamEvents"
parameters = { "query.once" = "true" }

[[operations]]
include-operation-id = ["getWorker", "reloadWorker"]
parameters = { "path.worker" = "a" }

[[operations]]
include-operation-id = ["submitJob", "cancelRun"]
parameters = { "query.worker" = "a" }

[[operations]]
include-operation-id = "drainWorker"
parameters = { "path.worker" = "spare" }
checks.not_a_server_error.enabled = false # while it exits, it is not available

[[operations]]
include-operation-id = "revokeToken"
parameters = { "path.token" = %q }

[[operations]]
include-operation-id = "getGraph"
parameters = { "path.graph" = %q }

[[operations]]
include-operation-id = ["getJob", "cancelJob", "streamJobLogs", "getJobResult", "dropJobResult"]
parameters = { "path.owner" = "a", "path.job" = %q }
`

func TestSchemathesisFindsTheServerAsItIsDescribed(t *testing.T) {
	program := need(t, "schemathesis")
	p := newPool(plainHost(t), anyPort, withAPI)
	a, b := p.join("a"), p.join("b")
	b.jobRunner("work 1")
	operator := p.as("operator")
	p.writeVersion(1, "[{nodes: p, labels: cpu}]", "p")
	operator.call(200, "POST /v1/graphs", p.read("v1"))
	a.await("knows b", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	input, _ := jobFile(t, 1, kib, "")
	id := fromJSON[madeByAPI](t, operator.call(202, "POST /v1/jobs?channel=work&worker=a&run=r", input)).ID
	operator.call(200, "GET /v1/jobs/"+id+"/result", nil)
	p.join("spare")
	p.await("has a link", func(s poolStatus) bool { return len(s.Links) > 0 })

	p.write("schemathesis.toml", fmt.Appendf(nil, schemathesisConfig,
		p.url(), operator.token, either(5, 100), idOf(t, p.token("")), p.status().Instances[0].Name, strings.TrimPrefix(id, "a/")))
	description, err := filepath.Abs("../../api/openapi.json")
	require.NoError(t, err)
	cmd := p.program(program, "--no-color", "--config-file", "schemathesis.toml", "run", description)
	cmd.Env = append(cmd.Env, "no_proxy=*", "PYTHONHASHSEED=0")
	run := launch(t, cmd)
	defer func() { t.Log(&run.stdout) }()
	run.exitsWithin(10*time.Minute, 0)
	require.Contains(t, run.stdout.String(), fmt.Sprint("Tested: ", len(operator.routes())))
}
