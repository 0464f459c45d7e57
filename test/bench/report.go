package main

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"text/tabwriter"
)

// A report is what -json writes.
type report struct {
	Kernel  string      `json:"kernel"`
	CPUs    int         `json:"cpus"`
	Runs    int         `json:"runs"`
	Seconds float64     `json:"seconds"`
	Rows    []rowReport `json:"rows"`
}

type rowReport struct {
	Name  string       `json:"name"`
	Title string       `json:"title"`
	Paths []pathReport `json:"paths,omitempty"` // ours first
	Goals []verdict    `json:"goals,omitempty"`
	Error string       `json:"error,omitempty"`
}

type pathReport struct {
	Name    string               `json:"name"`
	Medians figures              `json:"medians"`
	Samples map[metric][]float64 `json:"samples"`
}

type verdict struct {
	Metric  metric  `json:"metric"`
	Peer    string  `json:"peer,omitempty"`
	Value   float64 `json:"value"` // our median over the peer's, or by itself
	AtLeast float64 `json:"atLeast,omitempty"`
	AtMost  float64 `json:"atMost,omitempty"`
	Met     bool    `json:"met"`
}

func summarise(name string, runs []figures) pathReport {
	p := pathReport{Name: name, Medians: figures{}, Samples: map[metric][]float64{}}
	for _, run := range runs {
		for m, value := range run {
			p.Samples[m] = append(p.Samples[m], value)
		}
	}
	for m, samples := range p.Samples {
		p.Medians[m] = median(samples)
	}
	return p
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// judge compares the first path with a goal. It is not ok if the peer's figure is zero,
// as CPU time is in a run too short to measure.
func (g goal) judge(paths []pathReport) (v verdict, ok bool) {
	v = verdict{Metric: g.metric, Value: paths[0].Medians[g.metric], AtLeast: g.atLeast, AtMost: g.atMost}
	if g.peer != nil {
		v.Peer = g.peer.name
		theirs := paths[slices.IndexFunc(paths, func(p pathReport) bool { return p.Name == v.Peer })].Medians[g.metric]
		if theirs == 0 {
			return v, false
		}
		v.Value /= theirs
	}
	v.Met = v.Value >= g.atLeast && (g.atMost == 0 || v.Value <= g.atMost)
	return v, true
}

func (v verdict) String() string {
	value, times := fmt.Sprintf("%.2f", v.Value), ""
	if v.Peer != "" {
		value, times = value+"x "+v.Peer, "x"
	}
	outcome := "MISSED"
	if v.Met {
		outcome = "met"
	}
	switch {
	case v.AtLeast != 0:
		return fmt.Sprintf("%s\t%s\tgoal at least %g%s\t%s", v.Metric, value, v.AtLeast, times, outcome)
	case v.AtMost != 0:
		return fmt.Sprintf("%s\t%s\tgoal at most %g%s\t%s", v.Metric, value, v.AtMost, times, outcome)
	}
	return fmt.Sprintf("%s\t%s\t\t", v.Metric, value)
}

func (r rowReport) print() error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "\n%s: %s\n", r.Name, r.Title)
	if r.Error != "" {
		fmt.Fprintf(w, "  FAILED: %s\n", r.Error)
	}
	for _, p := range r.Paths {
		fmt.Fprintf(w, "  %s", p.Name)
		for _, m := range slices.Sorted(maps.Keys(p.Medians)) {
			fmt.Fprintf(w, "\t%s %s (%s to %s)", figure(p.Medians[m]), m, figure(slices.Min(p.Samples[m])), figure(slices.Max(p.Samples[m])))
		}
		fmt.Fprintln(w)
	}
	if err := w.Flush(); err != nil {
		return err
	}
	for _, v := range r.Goals {
		fmt.Fprintf(w, "    %s\n", v)
	}
	return w.Flush()
}

func figure(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}
