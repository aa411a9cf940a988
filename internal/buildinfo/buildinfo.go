// Package buildinfo says which source of tensorferry a program was built from.
package buildinfo

import (
	"regexp"
	"runtime/debug"
	"slices"
)

const module = "github.com/tensorferry/tensorferry"

// pseudoVersion matches the version that Go gives to a commit without a tag.
var pseudoVersion = regexp.MustCompile(`\d{14}-([0-9a-f]{12})$`)

// Commit returns the start of the commit's hash, with "-dirty" if the tree had
// changes. It is the tag if Go fetched the module by one, and empty if Go
// recorded neither.
func Commit() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return commit(info)
	}
	return ""
}

func commit(info *debug.BuildInfo) string {
	for _, dependency := range info.Deps {
		if dependency.Path == module { // the settings describe the program that embeds us
			return fetched(dependency)
		}
	}
	for _, setting := range info.Settings {
		if setting.Key == "vcs.revision" {
			hash := setting.Value[:min(12, len(setting.Value))]
			if slices.Contains(info.Settings, debug.BuildSetting{Key: "vcs.modified", Value: "true"}) {
				hash += "-dirty"
			}
			return hash
		}
	}
	return fetched(&info.Main)
}

func fetched(m *debug.Module) string {
	if m.Replace != nil {
		m = m.Replace
	}
	if match := pseudoVersion.FindStringSubmatch(m.Version); match != nil {
		return match[1]
	} else if m.Version == "(devel)" {
		return ""
	}
	return m.Version
}
