package agent

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
)

// A table is its heading and then its rows.
type table [][]string

func newTable(heading ...string) *table { return &table{heading} }

func (t *table) add(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = Printable(cmp.Or(fmt.Sprint(cell), "-"))
	}
	*t = append(*t, row)
}

// Printable quotes text that would break a column or steer the terminal.
func Printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// WriteTables prints the report for people. Tables without rows are left out.
// With an earlier report, counters have their rates beside them.
func (r Report) WriteTables(w io.Writer, earlier *Report) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	state := "ready"
	if !r.Ready {
		state = "not ready"
	}
	if r.Fabric != nil {
		state += ", on the software fabric"
	}
	fmt.Fprintf(out, "ib-agent %s: %s\n", r.Version, state)
	for _, t := range []*table{r.problems(), r.ports(), r.partitions(), r.groups(), r.pods(), r.neighbours(),
		r.ownGateways(), r.knownGateways(), r.vnics(), r.traffic(earlier), r.drops(earlier)} {
		if len(*t) == 1 {
			continue
		}
		fmt.Fprintln(out)
		for _, row := range *t {
			fmt.Fprintln(out, strings.Join(row, "\t"))
		}
	}
	return out.Flush()
}

func (r Report) problems() *table {
	t := newTable("WHERE", "PROBLEM")
	add := func(where, problems string) {
		for problem := range strings.Lines(problems) {
			t.add(where, strings.TrimSpace(problem))
		}
	}
	add("agent", r.Problem)
	for _, p := range r.Partitions {
		add(r.Name(p.Key), p.Problem)
	}
	for _, g := range r.Gateways {
		add(GatewayName(g), g.Problem)
	}
	for _, pod := range r.Pods {
		add(podName(pod.Key, pod.Pod), pod.Problem)
	}
	return t
}

func (r Report) ports() *table {
	t := newTable("PORT", "GUID", "FIRMWARE", "STATE", "RATE", "MTU", "LID", "SM LID", "P_KEYS")
	for _, p := range r.Ports {
		// LIDs are in decimal, as ibstat has them.
		rate, lid, smLID := fmt.Sprint(float64(p.Mbps)/1000, " Gb/s"), fmt.Sprint(p.LID), fmt.Sprint(p.SMLID)
		if p.RoCE {
			lid, smLID = "RoCE", ""
		}
		if !p.Active {
			rate, smLID = "", ""
		}
		t.add(p.Name, p.GUID, p.Firmware, p.State, rate, p.MTU, lid, smLID, commaList(p.PKeys))
	}
	return t
}

func (r Report) partitions() *table {
	t := newTable("PARTITION", "STATE", "MODE", "MEMBER", "PODS", "QPN", "Q_KEY", "MTU", "CONNECTIONS")
	for _, p := range r.Partitions {
		state, member := "up", "full"
		if p.Problem != "" {
			state = "down"
		}
		if p.Isolated {
			member = "limited"
		}
		if in := p.Instance; in != nil {
			t.add(r.Name(p.Key), state, p.Mode, member, p.Pods, in.Address.QPN, in.QKey, in.MTU, in.Connections)
		} else if in := p.EoIB; in != nil {
			t.add(r.Name(p.Key), state, linkName(true), member, p.Pods, in.QPN, fip.DataQKey, in.MTU, "")
		} else {
			t.add(r.Name(p.Key), state, p.Mode, member, p.Pods, "", "", "", "")
		}
	}
	return t
}

func (r Report) groups() *table {
	t := newTable("GROUP", "PARTITION", "MLID", "JOINED BY", "STATE")
	for _, p := range r.Partitions {
		if p.Instance == nil {
			continue
		}
		for _, g := range p.Instance.Groups {
			mlid := ""
			if g.MLID != 0 {
				mlid = fmt.Sprintf("%#x", uint16(g.MLID))
			}
			t.add(g.MGID, r.Name(p.Key), mlid, g.Via, cmp.Or(g.Error, "joined"))
		}
	}
	return t
}

func (r Report) pods() *table {
	t := newTable("POD", "NETWORK", "INTERFACE", "PARTITION", "ATTACH", "MTU", "ADDRESSES")
	for _, pod := range r.Pods {
		t.add(podName(pod.Key, pod.Pod), pod.Network, pod.IfName, r.Name(pod.Partition), pod.Attach, pod.MTU, commaList(pod.Addresses))
	}
	return t
}

func (r Report) neighbours() *table {
	t := newTable("NEIGHBOUR", "PARTITION", "MODE", "PORT GUID", "QPN")
	for _, p := range r.Partitions {
		if p.Instance == nil {
			continue
		}
		for _, n := range p.Instance.Neighbours {
			if n.Mode == ipoib.ReachUnresolved {
				t.add(n.Addr, r.Name(p.Key), n.Mode, "", "")
			} else {
				t.add(n.Addr, r.Name(p.Key), n.Mode, n.Address.GID.GUID(), n.Address.QPN)
			}
		}
	}
	return t
}

func commaList[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ",")
}
