package doctor

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/ib-cni/ib-cni/pkg/agent"
)

// A Level says how bad a finding is.
type Level string

// The levels. With a warning, pods still work.
const (
	Fault   Level = "fault"
	Warning Level = "warning"
	OK      Level = "ok"
)

var worstFirst = []Level{Fault, Warning, OK}

// A Finding is the outcome of one check.
type Finding struct {
	Level  Level  `json:"level"`
	Check  string `json:"check"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// Findings have the worst first, and among equals causes before consequences.
type Findings []Finding

func (f Findings) sorted() Findings {
	slices.SortStableFunc(f, func(a, b Finding) int {
		return cmp.Compare(slices.Index(worstFirst, a.Level), slices.Index(worstFirst, b.Level))
	})
	return f
}

// Faults counts the findings that keep pods from working.
func (f Findings) Faults() (count int) {
	for _, finding := range f {
		if finding.Level == Fault {
			count++
		}
	}
	return count
}

// Write prints the findings for people.
func (f Findings) Write(w io.Writer) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, finding := range f {
		level := string(finding.Level)
		if finding.Level == Fault {
			level = strings.ToUpper(level)
		}
		fmt.Fprintf(out, "%s\t%s\t%s\n", level, finding.Check, agent.Printable(strings.ReplaceAll(finding.Detail, "\n", "; ")))
		if finding.Remedy != "" {
			fmt.Fprintf(out, "\t\tremedy: %s\n", agent.Printable(finding.Remedy))
		}
	}
	return out.Flush()
}

func (e *examination) note(level Level, check, detail, remedy string) {
	e.findings = append(e.findings, Finding{level, check, detail, remedy})
}

func (e *examination) fault(check, detail, remedy string) { e.note(Fault, check, detail, remedy) }

func (e *examination) ok(check, format string, args ...any) {
	e.note(OK, check, fmt.Sprintf(format, args...), "")
}

// faultIf returns the level of a flaw in something that may not be in use.
func faultIf(needed bool) Level {
	if needed {
		return Fault
	}
	return Warning
}
