package buildinfo

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCommitOfEachKindOfBuild(t *testing.T) {
	checkout := func(modified string) []debug.BuildSetting {
		return []debug.BuildSetting{{Key: "vcs.revision", Value: "0123456789abcdef0123"}, {Key: "vcs.modified", Value: modified}}
	}
	ours := func(version string) debug.Module { return debug.Module{Path: module, Version: version} }
	untagged, replaced := ours("v0.1.1-0.20260102030405-fedcba987654"), ours("v0.1.0")
	replaced.Replace = &debug.Module{Path: "../tensorferry", Version: "(devel)"}

	for name, c := range map[string]struct {
		info debug.BuildInfo
		want string
	}{
		"a checkout":             {debug.BuildInfo{Main: ours("v0.1.0"), Settings: checkout("false")}, "0123456789ab"},
		"a changed checkout":     {debug.BuildInfo{Main: ours("v0.1.0+dirty"), Settings: checkout("true")}, "0123456789ab-dirty"},
		"an archive":             {debug.BuildInfo{Main: ours("(devel)")}, ""},
		"go install of a commit": {debug.BuildInfo{Main: untagged}, "fedcba987654"},
		"go install of a tag":    {debug.BuildInfo{Main: ours("v0.1.0")}, "v0.1.0"},
		"embedded":               {debug.BuildInfo{Deps: []*debug.Module{&untagged}, Settings: checkout("false")}, "fedcba987654"},
		"embedded from a folder": {debug.BuildInfo{Deps: []*debug.Module{&replaced}, Settings: checkout("false")}, ""},
	} {
		assert.Equal(t, c.want, commit(&c.info), name)
	}
}
