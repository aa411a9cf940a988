package label

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMatchingGoesBothWays(t *testing.T) {
	for _, c := range []struct {
		why                           string
		sets, exclude, has, mandatory string // "|" separates sets
		want                          bool
	}{
		{"no labels on either side", "", "", "", "", true},
		{"work that asks for nothing goes anywhere", "", "", "gpu big", "", true},
		{"a subset", "gpu", "", "gpu big", "", true},
		{"the same set in another order", "big gpu", "", "gpu big", "", true},
		{"one is missing", "gpu big", "", "gpu", "", false},
		{"letter case counts", "GPU", "", "gpu", "", false},
		{"a label is not a prefix", "gpu", "", "gpu=h100", "", false},
		{"the second alternative", "h100|a100 big", "", "a100 big", "", true},
		{"halves of two alternatives", "h100 big|a100 fast", "", "h100 fast", "", false},
		{"an excluded label", "gpu", "spot", "gpu spot", "", false},
		{"an excluded label that is absent", "gpu", "spot", "gpu", "", true},
		{"exclusion beats every alternative", "gpu|spot", "spot", "gpu spot", "", false},
		{"exclusion without a set", "", "spot", "spot", "", false},

		{"work that asks for nothing is kept out", "", "", "gpu", "private", false},
		{"as is work that asks only for others", "gpu", "", "gpu", "private", false},
		{"a mandatory label is a label", "private", "", "gpu", "private", true},
		{"all the mandatory ones", "private", "", "", "private eu", false},
		{"all of them, and more", "eu gpu private", "", "gpu", "private eu", true},
		{"one set must name them all", "private|eu", "", "", "private eu", false},
		{"the set that names them must match too", "private tpu|gpu", "", "gpu", "private", false},
		{"a mandatory label can be excluded", "private", "private", "", "private", false},
	} {
		s := Selector{Exclude: strings.Fields(c.exclude)}
		for set := range strings.SplitSeq(c.sets, "|") {
			if set != "" {
				s.Sets = append(s.Sets, strings.Fields(set))
			}
		}
		p := Profile{strings.Fields(c.has), strings.Fields(c.mandatory)}
		require.Equal(t, c.want, s.Matches(p), c.why)
		require.Equal(t, c.want, s.Matches(Profile{Labels: p.Labels}.With(Profile{Mandatory: p.Mandatory})), "%s, split over a worker and its runner", c.why)
	}
}

func TestAGPUIsLabelledByItsModel(t *testing.T) {
	for name, want := range map[string]string{
		"NVIDIA H100 80GB HBM3":   "gpu gpu=h100 gpu=nvidia-h100-80gb-hbm3",
		"NVIDIA A100-SXM4-80GB":   "gpu gpu=a100 gpu=nvidia-a100-sxm4-80gb",
		"NVIDIA GeForce RTX 4090": "gpu gpu=4090 gpu=nvidia-geforce-rtx-4090",
		"Orin":                    "gpu gpu=orin",
	} {
		require.Equal(t, strings.Fields(want), OfGPU(name))
	}
}
