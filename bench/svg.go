package bench

import (
	"cmp"
	"errors"
	"fmt"
	"html"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/units"
)

type point struct{ size, gbps float64 }

type curve struct {
	name   string
	dashed bool
	points []point
}

func (r *Report) curves() (curves []*curve) {
	add := func(name string, dashed bool, result Result, gbps float64) {
		i := slices.IndexFunc(curves, func(c *curve) bool { return c.name == name })
		if i < 0 {
			i = len(curves)
			curves = append(curves, &curve{name: name, dashed: dashed})
		}
		curves[i].points = append(curves[i].points, point{float64(result.Bytes) / float64(result.Tensors), gbps})
	}
	for _, result := range r.Results {
		if result.Path == "stage" {
			add("ceiling", true, result, result.CeilingGBps)
		}
		add(result.Path, false, result, result.GBps)
		for _, name := range slices.Sorted(maps.Keys(result.Baselines)) {
			add(name, true, result, result.Baselines[name])
		}
	}
	for _, c := range curves {
		slices.SortStableFunc(c.points, func(a, b point) int { return cmp.Compare(a.size, b.size) })
	}
	return curves
}

// WriteSVG plots throughput against the size of a tensor, with the ceiling and
// the baselines.
func (r *Report) WriteSVG(w io.Writer) error {
	if r.Machine.Fake {
		return errors.New("the driver is a fake, so there are no times to plot")
	}
	if len(r.Results) == 0 {
		return errors.New("there are no results to plot")
	}
	const width, height, left, right, top, bottom = 760.0, 400.0, 56.0, 570.0, 48.0, 344.0
	curves := r.curves()
	low, high, fastest := math.Inf(1), math.Inf(-1), 0.0
	for _, c := range curves {
		for _, p := range c.points {
			low, high = min(low, math.Floor(math.Log2(p.size))), max(high, math.Ceil(math.Log2(p.size)))
			fastest = max(fastest, p.gbps)
		}
	}
	high = max(high, low+1)
	step := math.Pow(10, math.Floor(math.Log10(fastest/2)))
	if fastest/step > 10 {
		step *= 5
	}
	peak := math.Ceil(fastest/step) * step
	x := func(log float64) float64 { return left + (right-left)*(log-low)/(high-low) }
	y := func(gbps float64) float64 { return bottom - (bottom-top)*gbps/peak }

	var svg strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	text := func(x, y float64, anchor, s string) {
		line(`<text x="%.0f" y="%.0f" text-anchor="%s">%s</text>`, x, y, anchor, html.EscapeString(s))
	}
	line(`<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" `+
		`font-family="sans-serif" font-size="12" fill="#222">`, width, height)
	line(`<rect width="100%%" height="100%%" fill="white"/>`)
	host := fmt.Sprintf("%s, %d cores, in CPU mode", r.Machine.CPU, r.Machine.Cores)
	text(left, 26, "start", "GB/s on "+cmp.Or(r.Machine.GPU, host))
	text((left+right)/2, height-14, "middle", "size of a tensor")
	for gbps := 0.0; gbps < peak+step/2; gbps += step {
		line(`<path d="M%g %.1fH%g" stroke="#ddd"/>`, left, y(gbps), right)
		text(left-8, y(gbps)+4, "end", fmt.Sprintf("%.3g", gbps))
	}
	for log := low; log <= high; log += math.Ceil((high - low) / 9) {
		text(x(log), bottom+18, "middle", units.FlagSize(int64(math.Exp2(log))))
	}
	colours := []string{"#222", "#0072b2", "#999", "#d55e00", "#009e73", "#cc79a7", "#e69f00"}
	for i, c := range curves {
		colour, dash := colours[i%len(colours)], ""
		if c.dashed {
			dash = ` stroke-dasharray="6 4"`
		}
		var points []string
		for _, p := range c.points {
			points = append(points, fmt.Sprintf("%.1f,%.1f", x(math.Log2(p.size)), y(p.gbps)))
			line(`<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>`, x(math.Log2(p.size)), y(p.gbps), colour)
		}
		line(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"%s/>`,
			strings.Join(points, " "), colour, dash)
		at := top + 8 + 20*float64(i)
		line(`<path d="M%g %gh24" stroke="%s" stroke-width="2"%s/>`, right+14, at, colour, dash)
		text(right+44, at+4, "start", c.name)
	}
	line("</svg>")
	_, err := io.WriteString(w, svg.String())
	return err
}
