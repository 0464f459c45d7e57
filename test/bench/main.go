// Bench measures ib-cni on the software fabric beside what users would pick instead.
// A missed goal is reported; only a row that cannot be measured makes it fail.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
	"github.com/ib-cni/ib-cni/test/bench/load"
	"github.com/ib-cni/ib-cni/test/lab"
)

// loadArg makes this program one end of a workload.
const loadArg = "load"

var (
	rowNames = flag.String("rows", "", "run only the rows with these comma-separated `names`")
	runs     = flag.Int("runs", 5, "runs of each path in a row")
	duration = flag.Duration("duration", 3*time.Second, "length of a run; under 1s is only a trial")
	jsonPath = flag.String("json", "", "also write every sample to this `file`")
	alone    = flag.Bool("alone", false, "leave the peers out, as for profiling")
	plotPath = flag.String("plot", "", "also draw the TCP rows into this SVG `file`")
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) == 3 && os.Args[1] == loadArg {
		return load.Run(os.Args[2])
	}
	flag.Usage = printUsage
	flag.Parse()
	if *runs < 1 || *duration <= 0 || flag.NArg() > 0 {
		return errors.New("-runs and -duration must be positive, and rows are named with -rows")
	}
	chosen, err := chooseRows(*rowNames)
	if err != nil {
		return err
	}
	lab.Isolate()
	if *cardsRole != "" {
		return runOnCards()
	}

	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return err
	}
	all := report{Kernel: unix.ByteSliceToString(system.Release[:]), CPUs: runtime.NumCPU(), Runs: *runs, Seconds: duration.Seconds()}
	fmt.Printf("Linux %s, %d CPUs, MTU %d, software fabric: no figure is from a real card.\n", all.Kernel, all.CPUs, defaultMTU)
	fmt.Printf("Medians (and ranges) of %d interleaved runs of %s. The first path of a row is ours.\n", *runs, *duration)
	var faults []error
	for _, r := range chosen {
		if *alone {
			r.goals = nil
		}
		result := rowReport{Name: r.name, Title: r.title}
		if err := r.measure(&result); err != nil {
			result.Error = err.Error()
			faults = append(faults, fmt.Errorf("row %s failed", r.name))
		}
		all.Rows = append(all.Rows, result)
		faults = append(faults, result.print())
	}
	if *jsonPath != "" {
		text, err := json.MarshalIndent(all, "", "\t")
		faults = append(faults, err, os.WriteFile(*jsonPath, append(text, '\n'), 0o644))
	}
	if *plotPath != "" {
		faults = append(faults, os.WriteFile(*plotPath, all.plot(), 0o644))
	}
	return errors.Join(faults...)
}

func printUsage() {
	fmt.Fprintln(os.Stderr, "Usage: make bench BENCH='[options]'")
	flag.PrintDefaults()
	fmt.Fprintln(os.Stderr, "Rows:")
	for _, r := range rows {
		fmt.Fprintf(os.Stderr, "  %-10s %s\n", r.name, r.title)
	}
}

func chooseRows(names string) (chosen []row, err error) {
	if names == "" {
		return rows, nil
	}
	for name := range strings.SplitSeq(names, ",") {
		i := slices.IndexFunc(rows, func(r row) bool { return r.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no row is called %q: -help lists them", name)
		}
		chosen = append(chosen, rows[i])
	}
	return chosen, nil
}

func (r row) paths() []*path {
	paths := []*path{r.ours}
	for _, g := range r.goals {
		if g.peer != nil && !slices.Contains(paths, g.peer) {
			paths = append(paths, g.peer)
		}
	}
	return paths
}

// measure builds the row's paths afresh.
func (r row) measure(result *rowReport) (err error) {
	var built undo.Stack
	defer func() { err = errors.Join(err, built.Unwind()) }()
	paths := r.paths()
	beds := make([]*bed, len(paths))
	for i, p := range paths {
		if beds[i], err = p.build(); err != nil {
			return fmt.Errorf("build %s: %w", p.name, err)
		}
		built.Push(beds[i].lab.Close)
	}
	return r.interleave(result, func(i int) (figures, error) {
		got, err := r.work(beds[i], *duration)
		if err != nil {
			return nil, fmt.Errorf("%w\n%s", err, beds[i].lab.Logs())
		}
		return got, nil
	})
}

// interleave takes turns among the row's paths, so that a drift in the machine's speed
// touches all alike.
func (r row) interleave(result *rowReport, runOn func(path int) (figures, error)) error {
	paths := r.paths()
	samples := make([][]figures, len(paths))
	for run := range *runs {
		for turn := range paths {
			i := (run + turn) % len(paths)
			got, err := runOn(i)
			if err != nil {
				return fmt.Errorf("run on %s: %w", paths[i].name, err)
			}
			samples[i] = append(samples[i], got)
		}
	}
	for i, p := range paths {
		result.Paths = append(result.Paths, summarise(p.name, samples[i]))
	}
	for _, g := range r.goals {
		if v, ok := g.judge(result.Paths); ok {
			result.Goals = append(result.Goals, v)
		}
	}
	return nil
}
