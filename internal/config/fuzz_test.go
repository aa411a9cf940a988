package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

const everySetting = `name: é
device: CUDA:1
copy-path: loop
arena: 1.5 GiB
segment: 64m
retire-after: 1m 30s
spill: /var/my spill
spill-after: 0
channel-limit: 4096
cache: .5g
label: [gpu=h100, 声]
mandatory-label: a, b
max-jobs: 7
listen: "[::1]:7410"
advertise: head
join-file: token
state: state
plain-data: yes
peer-timeout: 2s
http: 9400
pprof: on
drain-timeout: 500ms
log-level: warning
log-format: json
`

const someRunners = `runners:
  - &first
    name: embed
    channel: work
    command: python "my runner.py"
    dir: my models
    env: {HF_HOME: /data, EMPTY: }
    labels: [model=é]
    mandatory-labels: x
    concurrency: 4
    min: 1
    max: 2
    idle: 0
    start-timeout: 1h
  - {<<: *first, name: again}
  - {name: nodes, graph: g, nodes: [a, b], command: [run, "a b"]}
`

func FuzzLoad(f *testing.F) {
	f.Add([]byte(everySetting))
	f.Add([]byte(someRunners))
	f.Add([]byte("arnea: 1\nlabel: [{gpu: h100}]\npprof: true\n"))
	path := filepath.Join(f.TempDir(), "worker.yaml")
	f.Fuzz(func(t *testing.T, source []byte) {
		load := func(source []byte, environ ...string) (Config, error) {
			require.NoError(t, os.WriteFile(path, source, 0o600))
			c, _, err := Register(pflag.NewFlagSet("", 0)).Load(append(environ, prefix+"CONFIG="+path))
			return c, err
		}
		var c Config
		var err error
		parsetest.BoundHeap(t, parsetest.YAMLHeap(source), func() { c, err = load(source) })
		for form, saved := range parsetest.Resaved(string(source)) {
			again, againErr := load(saved)
			require.Equal(t, []any{c, fmt.Sprint(err)}, []any{again, fmt.Sprint(againErr)}, form)
		}
		if _, usage := err.(UsageError); err != nil && !usage {
			require.ErrorAs(t, err, new(*yamlfile.Error))
			require.Less(t, strings.Count(err.Error(), "\n"), maxMistakes, "a line for each mistake")
		}
		if err != nil {
			return
		}
		for i, spec := range c.Runners {
			require.NoError(t, spec.Check(c.Runners[:i]))
			require.True(t, filepath.IsAbs(spec.Dir))
		}
		require.Positive(t, min(c.Arena, c.Segment, int64(c.MaxJobs)))
		require.GreaterOrEqual(t, min(c.RetireAfter, c.SpillAfter, c.PeerTimeout, c.DrainTimeout), time.Duration(0))

		// The same settings as variables give the same configuration.
		var environ []string
		for _, s := range c.settings() {
			if size, ok := s.value.target.(*int64); !ok {
				environ = append(environ, variable(s.key)+"="+s.value.show())
			} else if *size != 0 { // it is shown rounded
				environ = append(environ, fmt.Sprint(variable(s.key), "=", *size))
			}
		}
		again, err := load(nil, environ...)
		require.NoError(t, err)
		again.Runners = c.Runners
		require.Equal(t, c, again)
	})
}
