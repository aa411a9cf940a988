package e2e

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	embedding "github.com/tensorferry/tensorferry/worker"
)

// awaitSettings waits until the members are just these, each as NAME=STATE@VERSION of its shared settings.
func (p *pool) awaitSettings(want ...string) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint("the shared settings are ", want), func() (bool, any) {
		var status struct {
			Workers []struct {
				Name     string
				Settings struct {
					State   string
					Version int
				}
			}
		}
		require.NoError(p.t, json.Unmarshal([]byte(p.run("cluster status --state state --json")), &status))
		var got []string
		for _, w := range status.Workers {
			got = append(got, fmt.Sprint(w.Name, "=", w.Settings.State, "@", w.Settings.Version))
		}
		return slices.Equal(got, want), got
	})
}

func (p *pool) share(settings ...string) string {
	p.t.Helper()
	return p.run("cluster config set --state state", settings...)
}

func (w *worker) cacheBudget() int64 { return w.status().Cache.BudgetBytes }

// capacities lists the limits on jobs that the worker's events have announced.
func (w *worker) capacities() (limits []string) {
	for _, e := range w.events() {
		if e.Kind == "node.request_capacity_changed" {
			limits = append(limits, e.Subjects["max_jobs"])
		}
	}
	return limits
}

func TestSharedSettingsReachEveryWorkerAndYieldToItsOwn(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	plain, flagged, far := p.join("a"), p.join("b", "--cache", "1MiB"), p.another()
	far.write("c.yaml", []byte("cache: 2MiB\n"))
	far.wrapper = []string{"sh", "-c", `TENSORFERRY_MAX_JOBS=256 exec "$@"`, "sh"} // the default, given on purpose
	filed := far.member("c", p.token(""), "--config", "c.yaml")
	filed.status()
	far.write("c.yaml", []byte("label: edited\n"))

	require.Contains(t, p.share("cache=3000001", "max-jobs=1", "label=site=é,fast"), "version 1")
	p.awaitSettings("a=current@1", "b=current@1", "c=current@1")
	require.EqualValues(t, []int64{3000001, mib, 2 * mib}, []int64{plain.cacheBudget(), flagged.cacheBudget(), filed.cacheBudget()})
	require.ElementsMatch(t, []string{"cpu", "fast", "site=é"}, p.status().Workers[2].Labels, "an edit of the file waits for a reload")
	require.Equal(t, []string{"1"}, plain.capacities())
	require.Empty(t, filed.capacities())
	require.Regexp(t, `cache +3000001 +b, c\nlabel +site=é,fast *\nmax-jobs +1 +c\n`, p.run("cluster config show --state state"))

	plain.jobRunner("work 4")
	submitter := plain.dial("submitter")
	first := startJob(t, submitter, work(1, "block", "fast"))
	awaitJob(t, submitter, first.ID, inState("running"))
	second := work(2, "", "fast")
	second.NoWait = true
	failure(t, submitter, second, client.ErrFull)

	far.run("reload --worker c")
	require.EqualValues(t, 3000001, filed.cacheBudget(), "the file no longer gives it")
	eventually(t, "the pool knows what the reload overrides", func() (bool, any) {
		shown := strings.Join(strings.Fields(p.run("cluster config show --state state")), " ")
		return strings.Contains(shown, "cache 3000001 b label site=é,fast c max-jobs"), shown
	})

	require.Contains(t, p.share("max-jobs=1"), "version 1", "the same value makes no version")
	require.Contains(t, p.share("cache=", "max-jobs="), "version 2")
	p.awaitSettings("a=current@2", "b=current@2", "c=current@2")
	require.EqualValues(t, 4*mib, plain.cacheBudget())
	require.Equal(t, []string{"1", "256"}, plain.capacities())
	complete(t, submitter, second)
	require.JSONEq(t, `{"version": 2, "values": {"label": "site=é,fast"}}`, p.run("cluster config show --state state --json"))
}

func TestAWorkerThatWasAwayCatchesUpWithTheSharedSettings(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	stopped, paused := p.join("a"), p.join("b")
	p.share("cache=1MiB")
	p.awaitSettings("a=current@1", "b=current@1")
	stopped.signal(syscall.SIGINT)
	stopped.exits(0)
	paused.pause()
	p.share("cache=2MiB")
	p.coordinator.kill()
	p.startCoordinator()
	p.share("log-format=json")
	p.awaitSettings("a=lagging@1", "b=lagging@1")
	require.Contains(t, p.run("cluster status --state state"), "b lags: it has version 1 of the shared settings, not 3")

	paused.resume()
	again := stopped.host.member("a", "")
	require.EqualValues(t, 2*mib, again.cacheBudget(), "it has them before it serves")
	p.awaitSettings("a=current@3", "b=current@3")
	require.EqualValues(t, 2*mib, paused.cacheBudget())
	paused.stderr.await(t, `"msg":"applied the shared settings"`)
	require.NotContains(t, p.run("cluster status --state state"), "lags")
}

func TestAWorkerAdmitsNoClientUntilItHasAppliedTheSharedSettings(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	p.share("max-jobs=1")
	config := embedding.Config{
		Name: "a", Dir: t.TempDir(), Device: "cpu", Arena: 8 * mib, Listen: anyPort, Join: p.token(""), Log: slog.New(slog.DiscardHandler),
	}
	dialed := make(chan error, 1)
	dial := sync.OnceFunc(func() {
		c, err := client.Dialer{Dir: config.Dir}.Dial(soon(t), "a")
		if err == nil {
			_ = c.Close()
		}
		dialed <- err
	})
	config.SharedSettings = func(map[string]string, func(embedding.Config) error) ([]string, error) {
		dial()
		return nil, nil
	}
	w, err := embedding.Start(config)
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()
	require.ErrorIs(t, <-dialed, client.ErrUnavailable)
}

func TestAWorkerRefusesSharedSettingsWholeAndSaysWhy(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	p.join("a")
	far := p.another()
	far.write("b.yaml", fmt.Appendf(nil, "label: [%s]\n", strings.Join(longLabels(255), ", ")))
	b := far.member("b", p.token(""), "--config", "b.yaml")
	b.status()
	p.share("cache=1MiB")
	p.awaitSettings("a=current@1", "b=current@1")

	p.share("cache=2MiB", "mandatory-label=x,y")
	p.awaitSettings("a=current@2", "b=refused@1")
	const why = "257 labels are above the limit of 256"
	require.Contains(t, p.run("cluster status --state state"), "b refused version 2 of the shared settings, and keeps version 1: "+why)
	require.Contains(t, strings.Join(b.status().Warnings, "\n"), why)
	require.EqualValues(t, mib, b.cacheBudget())
	b.awaitEvents("diagnostic.warning_raised")

	far.write("b.yaml", []byte("label: few\n"))
	far.run("reload --worker b")
	p.awaitSettings("a=current@2", "b=current@2")
	require.EqualValues(t, 2*mib, b.cacheBudget())
	require.NotContains(t, strings.Join(b.status().Warnings, "\n"), why)
}

func TestBadSharedSettingsChangeNothing(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	for bad, why := range map[string]string{
		"runners=[{command:sh}]": "only the commands that its own file lists",
		"arena=1GiB":             "needs a restart",
		"max-job=4":              "did you mean max-jobs?",
		"max-jobs=0":             "max-jobs: \"0\" is not a whole number",
		"colour=":                "is unknown",
	} {
		p.start("cluster config set --state state cache=1MiB", bad).exits(1).complains(why)
	}
	p.start("cluster config set --state state cache").exits(2).complains("KEY=VALUE")
	p.start("cluster config set --state state label=a label=b").exits(2).complains("twice")
	require.JSONEq(t, `{"version": 0, "values": {}}`, p.run("cluster config show --state state --json"))
}

func TestAnOperatorSetsAndAViewerSeesSharedSettingsFromAnotherHost(t *testing.T) {
	p := newPool(newHost(t), anyPort, "--api "+anyPort)
	a, far := p.join("a"), p.another()
	url := regexp.MustCompile(`url=(\S+)`).FindStringSubmatch(p.coordinator.stderr.String())[1]
	for _, role := range []string{"operator", "viewer"} {
		far.write(role, []byte(p.token("--role "+role)))
	}
	far.run("cluster config set cache=1MiB --token-file operator --pool " + url)
	far.start("cluster config set cache=2MiB --token-file viewer --pool " + url).exits(1).complains("viewer")
	require.JSONEq(t, `{"version": 1, "values": {"cache": "1MiB"}}`, far.run("cluster config show --json --token-file viewer --pool "+url))
	p.awaitSettings("a=current@1")
	require.EqualValues(t, mib, a.cacheBudget())
}

func TestAnEmbeddedWorkerThatTakesNoSharedSettingsSaysSo(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	w, err := embedding.Start(embedding.Config{
		Name: "a", Dir: t.TempDir(), Device: "cpu", Arena: 8 * mib, Listen: anyPort, Join: p.token(""), Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()
	p.share("max-jobs=1")
	p.awaitSettings("a=refused@0")
	require.Contains(t, p.run("cluster status --state state"), "takes no shared settings")
	p.share("max-jobs=")
	p.awaitSettings("a=current@2")
}
