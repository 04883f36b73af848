package bench

import (
	_ "embed"
	"html/template"
	"io"
	"math"
	"slices"
	"strconv"
)

//go:embed report.html
var page string

// The area of a plot that holds its points, in the units of the page's SVG.
const plotLeft, plotRight, plotTop, plotBottom = 90.0, 610.0, 50.0, 250.0

// maxLabels is how many labels of four digits fit side by side under a plot.
const maxLabels = 11

// plot is a line chart with the sizes evenly spaced along it.
type plot struct {
	Title  string
	Sizes  []mark
	Ticks  []mark
	Lines  []line
	Chosen float64 // where the recommended size is, or 0
}

type mark struct {
	At    float64
	Label string
}

type line struct {
	Name, Colour string
	value        func(Result) float64
	Points       []point
}

type point struct{ X, Y float64 }

// WriteHTML writes the report as one page that needs no other file and runs no script.
func (r *Report) WriteHTML(w io.Writer) error {
	funcs := template.FuncMap{"percent": func(share float64) string { return strconv.Itoa(int(math.Round(100*share))) + "%" }}
	return template.Must(template.New("").Funcs(funcs).Parse(page)).Execute(w, struct {
		*Report
		Plots []plot
	}{r, []plot{
		r.plot("Requests a second", line{Colour: "#0b62a4", value: func(r Result) float64 { return r.RPS }}),
		r.plot("Latency in milliseconds:",
			line{Name: "p50", Colour: "#0b62a4", value: func(r Result) float64 { return r.P50 }},
			line{Name: "p95", Colour: "#a86400", value: func(r Result) float64 { return r.P95 }},
			line{Name: "p99", Colour: "#a3237c", value: func(r Result) float64 { return r.P99 }}),
	}})
}

func (r *Report) plot(title string, lines ...line) plot {
	p := plot{Title: title, Lines: lines}
	highest := 0.001
	for _, result := range r.Results {
		for _, l := range lines {
			highest = max(highest, l.value(result))
		}
	}
	unit := math.Pow10(int(math.Floor(math.Log10(highest / 4))))
	step := math.Ceil(highest/4/unit) * unit
	height := func(value float64) float64 { return math.Round(plotBottom - value/(4*step)*(plotBottom-plotTop)) }
	for i := range 5 {
		value := float64(i) * step
		p.Ticks = append(p.Ticks, mark{height(value), strconv.FormatFloat(value, 'f', -1, 32)})
	}
	// Where there is no room to label every size, the recommended one is among those labelled.
	stride := (len(r.Results) + maxLabels - 1) / maxLabels
	chosen := max(slices.IndexFunc(r.Results, func(result Result) bool { return result.Size == r.Recommended }), 0)
	for i, result := range r.Results {
		x := math.Round(plotLeft + (float64(i)+0.5)/float64(len(r.Results))*(plotRight-plotLeft))
		if (i-chosen)%stride == 0 {
			p.Sizes = append(p.Sizes, mark{x, strconv.Itoa(result.Size)})
		}
		if result.Size == r.Recommended {
			p.Chosen = x
		}
		for j := range lines {
			lines[j].Points = append(lines[j].Points, point{x, height(lines[j].value(result))})
		}
	}
	return p
}
