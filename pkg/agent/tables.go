package agent

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A table is its heading and then its rows.
type table [][]string

func newTable(heading ...string) *table { return &table{heading} }

func (t *table) add(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(fmt.Sprint(cell), "-")
		// Users' text must neither break a column nor steer the terminal.
		if strings.ContainsFunc(row[i], func(r rune) bool { return !unicode.IsPrint(r) }) {
			row[i] = strconv.Quote(row[i])
		}
	}
	*t = append(*t, row)
}

// WriteTables prints the report for people. Tables without rows are left out.
func (r Report) WriteTables(w io.Writer) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	state := "ready"
	if !r.Ready {
		state = "not ready"
	}
	fmt.Fprintf(out, "ib-agent %s: %s\n", r.Version, state)
	for _, t := range []*table{r.problems(), r.ports(), r.partitions(), r.pods(), r.neighbours(), r.traffic(), r.drops()} {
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

// name returns a partition's name for people, as mlx5_2:1/0x8010.
func (r Report) name(key partition.Key) string {
	port := key.GUID.String()
	if i := slices.IndexFunc(r.Ports, func(port partition.PortStatus) bool { return port.GUID == key.GUID }); i >= 0 {
		port = r.Ports[i].Name
	}
	return port + "/" + key.PKey.String()
}

func (r Report) problems() *table {
	t := newTable("WHERE", "PROBLEM")
	add := func(where, problems string) {
		for problem := range strings.Lines(problems) {
			t.add(where, strings.TrimSpace(problem))
		}
	}
	for _, p := range r.Partitions {
		add(r.name(p.Key), p.Problem)
	}
	for _, pod := range r.Pods {
		add(podName(pod.Key, pod.Pod), pod.Problem)
	}
	return t
}

func (r Report) ports() *table {
	t := newTable("PORT", "GUID", "STATE", "GB/S", "MTU", "LID", "SM LID", "P_KEYS")
	for _, p := range r.Ports {
		t.add(p.Name, p.GUID, p.State, float64(p.Mbps)/1000, p.MTU, p.LID, p.SMLID, commaList(p.PKeys))
	}
	return t
}

func (r Report) partitions() *table {
	t := newTable("PARTITION", "MODE", "PODS", "MEMBER", "QPN", "MTU", "GROUPS", "JOINED BY", "CONNECTIONS")
	for _, p := range r.Partitions {
		member := "full"
		if p.Isolated {
			member = "limited"
		}
		if in := p.Instance; in != nil && len(in.Groups) > 0 {
			t.add(r.name(p.Key), p.Mode, p.Pods, member, in.Address.QPN, in.MTU, len(in.Groups), in.Groups[0].Via, in.Connections)
		} else {
			t.add(r.name(p.Key), p.Mode, p.Pods, member, "", "", "", "", "")
		}
	}
	return t
}

func (r Report) pods() *table {
	t := newTable("POD", "NETWORK", "INTERFACE", "PARTITION", "ATTACH", "MTU", "ADDRESSES")
	for _, pod := range r.Pods {
		t.add(podName(pod.Key, pod.Pod), pod.Network, pod.IfName, r.name(pod.Partition), pod.Attach, pod.MTU, commaList(pod.Addresses))
	}
	return t
}

func (r Report) neighbours() *table {
	t := newTable("NEIGHBOUR", "PARTITION", "MODE", "GID", "QPN")
	for _, p := range r.Partitions {
		if p.Instance == nil {
			continue
		}
		for _, n := range p.Instance.Neighbours {
			t.add(n.Addr, r.name(p.Key), n.Mode, n.Address.GID, n.Address.QPN)
		}
	}
	return t
}

func (r Report) traffic() *table {
	t := newTable("TRAFFIC", "PARTITION", "SENT", "BYTES", "RECEIVED", "BYTES")
	for _, p := range r.Partitions {
		if p.Instance == nil {
			continue
		}
		c := p.Instance.Traffic
		t.add("datagrams", r.name(p.Key), c.DatagramsSent.Packets, c.DatagramsSent.Bytes, c.DatagramsReceived.Packets, c.DatagramsReceived.Bytes)
		t.add("connected frames", r.name(p.Key), c.FramesSent.Packets, c.FramesSent.Bytes, c.FramesReceived.Packets, c.FramesReceived.Bytes)
	}
	return t
}

func (r Report) drops() *table {
	t := newTable("DROP REASON", "PARTITION", "PACKETS")
	for _, p := range r.Partitions {
		add := func(counts map[string]uint64) {
			for _, reason := range slices.Sorted(maps.Keys(counts)) {
				if counts[reason] > 0 {
					t.add(reason, r.name(p.Key), counts[reason])
				}
			}
		}
		add(p.Filtered)
		if p.Instance != nil {
			add(p.Instance.Drops)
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
