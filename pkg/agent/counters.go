package agent

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func (r Report) traffic(earlier *Report) *table {
	t := newTable("TRAFFIC", "PARTITION", "PACKETS", "BYTES")
	if earlier != nil {
		t = newTable("TRAFFIC", "PARTITION", "PACKETS", "BYTES", "PACKETS/S", "BITS/S")
	}
	for _, p := range r.Partitions {
		flows := Flows(p)
		before := make([]Flow, len(flows))
		copy(before, Flows(earlier.partition(p.Key)))
		for i, flow := range flows {
			row := []any{string(flow.Transport) + " " + flow.Direction, r.Name(p.Key), flow.Packets, flow.Bytes}
			if earlier != nil {
				row = append(row, r.rate(earlier, before[i].Packets, flow.Packets), r.rate(earlier, 8*before[i].Bytes, 8*flow.Bytes))
			}
			t.add(row...)
		}
	}
	return t
}

func (r Report) drops(earlier *Report) *table {
	t := newTable("DROP REASON", "PARTITION", "PACKETS")
	if earlier != nil {
		t = newTable("DROP REASON", "PARTITION", "PACKETS", "PACKETS/S")
	}
	add := func(name string, drops, before map[string]uint64) {
		for _, reason := range slices.Sorted(maps.Keys(drops)) {
			row := []any{reason, name, drops[reason]}
			if earlier != nil {
				row = append(row, r.rate(earlier, before[reason], drops[reason]))
			}
			if drops[reason] > 0 {
				t.add(row...)
			}
		}
	}
	for _, p := range r.Partitions {
		add(r.Name(p.Key), Drops(p), Drops(earlier.partition(p.Key)))
	}
	for _, port := range r.Ports {
		add(port.Name, r.cardDrops(port.GUID), earlier.cardDrops(port.GUID))
	}
	return t
}

// cardDrops is empty if there is no report, or no such port in it.
func (r *Report) cardDrops(guid ib.GUID) map[string]uint64 {
	drops := make(map[string]uint64)
	if r == nil {
		return drops
	}
	for _, port := range r.Ports {
		if port.GUID == guid {
			for reason, count := range port.Drops {
				drops["card_"+string(reason)] = count
			}
		}
	}
	return drops
}

// partition is zero if there is no report, or no such partition in it.
func (r *Report) partition(key partition.Key) partition.Status {
	if r != nil {
		if i := slices.IndexFunc(r.Partitions, func(p partition.Status) bool { return p.Key == key }); i >= 0 {
			return r.Partitions[i]
		}
	}
	return partition.Status{}
}

// rate returns a counter's growth per second, as 12.3k.
func (r Report) rate(earlier *Report, before, now uint64) string {
	seconds := r.Time.Sub(earlier.Time).Seconds()
	if seconds <= 0 { // the clock was set back
		return ""
	}
	if now < before { // the instance has restarted
		before = 0
	}
	rate, prefixes := float64(now-before)/seconds, []string{"", "k", "M", "G", "T"}
	for rate >= 1000 && len(prefixes) > 1 {
		rate, prefixes = rate/1000, prefixes[1:]
	}
	return fmt.Sprintf("%.1f%s", rate, prefixes[0])
}
