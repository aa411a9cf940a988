// Package top shows the workers of a host on a terminal.
//
// A model takes surveys, render turns it into a frame, and neither does any IO.
// A rate is the difference between two answers of one generation of a worker:
// across a restart or a silence there is none.
package top

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
)

// trendLength is how many rates a worker's trend shows.
const trendLength = 20

// model is the latest survey, and what follows from those before it.
type model struct {
	dir      string
	interval time.Duration

	at      time.Time
	workers []worker
	serving []worker // those of them that have figures to show
}

type worker struct {
	survey.Worker
	rates *rates    // nil until two answers can be compared
	trend []float64 // the larger of the two byte rates, oldest first
}

// rates are by the second.
type rates struct {
	passesStaged, bytesStaged, passesDelivered, bytesDelivered float64
}

// add takes the next survey.
func (m *model) add(workers []survey.Worker) {
	earlier := make(map[string]worker)
	for _, w := range m.workers {
		earlier[w.Name] = w
	}
	m.at = time.Now()
	m.workers, m.serving = nil, nil
	for _, now := range workers {
		before := earlier[now.Name]
		w := worker{Worker: now, rates: between(before.Worker, now)}
		if w.rates != nil {
			w.trend = append(w.trend, before.trend[max(len(before.trend)-trendLength+1, 0):]...)
			w.trend = append(w.trend, max(w.rates.bytesStaged, w.rates.bytesDelivered))
		}
		m.workers = append(m.workers, w)
		if w.Serving() {
			m.serving = append(m.serving, w)
		}
	}
}

func between(a, b survey.Worker) *rates {
	seconds := b.At.Sub(a.At).Seconds()
	if !a.Serving() || !b.Serving() || a.Generation != b.Generation || seconds <= 0 {
		return nil
	}
	rate := func(before, after uint64) float64 { return float64(after-min(before, after)) / seconds }
	return &rates{
		passesStaged:    rate(a.PassesStaged, b.PassesStaged),
		bytesStaged:     rate(a.BytesStaged, b.BytesStaged),
		passesDelivered: rate(a.PassesDelivered, b.PassesDelivered),
		bytesDelivered:  rate(a.BytesDelivered, b.BytesDelivered),
	}
}
