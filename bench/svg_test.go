package bench

import (
	"bytes"
	"encoding/xml"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSVGShowsEveryCurve(t *testing.T) {
	const markup = `<b a="1">R&D's</b>`
	for _, sizes := range [][]int{{8}, {4096}, {64 << 20, 256, 5000}} {
		report := &Report{Machine: Machine{GPU: markup}}
		for _, size := range sizes {
			rate := float64(size) / 1e6
			report.Results = append(report.Results,
				Result{Path: "stage", Tensors: 2, Bytes: 2 * size, GBps: rate, CeilingGBps: 2 * rate, Baselines: map[string]float64{markup: 3 * rate}},
				Result{Path: "e2e", Tensors: 2, Bytes: 2 * size, GBps: rate / 2, CeilingGBps: 2 * rate})
		}
		var out bytes.Buffer
		require.NoError(t, report.WriteSVG(&out))
		require.NotRegexp(t, "NaN|Inf", out.String())
		var svg struct {
			XMLName xml.Name   `xml:"http://www.w3.org/2000/svg svg"`
			Width   float64    `xml:"width,attr"`
			Height  float64    `xml:"height,attr"`
			Texts   []string   `xml:"text"`
			Curves  []struct{} `xml:"polyline"`
			Points  []struct {
				X float64 `xml:"cx,attr"`
				Y float64 `xml:"cy,attr"`
			} `xml:"circle"`
		}
		require.NoError(t, xml.Unmarshal(out.Bytes(), &svg))
		require.Subset(t, svg.Texts, []string{"GB/s on " + markup, "ceiling", "stage", "e2e", markup})
		require.Len(t, svg.Curves, 4)
		require.Len(t, svg.Points, 4*len(sizes))
		for _, p := range svg.Points {
			require.True(t, p.X > 0 && p.X < svg.Width && p.Y > 0 && p.Y < svg.Height, "%v is off the plot", p)
		}
	}
}

func TestSVGNeedsTimes(t *testing.T) {
	require.ErrorContains(t, new(Report).WriteSVG(io.Discard), "no results")
	require.ErrorContains(t, (&Report{Machine: Machine{Fake: true}}).WriteSVG(io.Discard), "fake")
}
