package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

const startManager = "start a subnet manager on one host or switch of the subnet (`systemctl start opensm`), or read its log"

func (e *examination) checkFabric(ctx context.Context) {
	for _, selector := range e.selectors() {
		e.want(selector)
	}
	anyActive := slices.ContainsFunc(e.ports, func(port *hermon.Port) bool { return port.Info().State == hermon.PortActive })
	// A port with a link says more about a dead node than one that may never have had a cable.
	slices.SortStableFunc(e.ports, func(a, b *hermon.Port) int { return int(b.Info().State) - int(a.Info().State) })
	for _, port := range e.ports {
		var wanted []ib.PKey
		for key := range e.wanted {
			if key.GUID == guidOf(port) {
				wanted = append(wanted, key.PKey)
			}
		}
		slices.Sort(wanted)
		if !e.checkPort(port, len(wanted) > 0 || !anyActive) || !e.checkSubnet(ctx, port, wanted) {
			e.explained[partition.Key{GUID: guidOf(port)}] = true
		}
	}
}

func (e *examination) checkPort(port *hermon.Port, needed bool) (active bool) {
	switch info := port.Info(); info.State {
	case hermon.PortActive:
		e.ok("port", "%s (GUID %s) is active at %s, MTU %d", port, guidOf(port), gbps(info.Mbps), info.MTU.Bytes())
		return true
	case hermon.PortInit, hermon.PortArmed:
		e.note(faultIf(needed), "subnet manager", fmt.Sprintf("%s has a link, but no subnet manager has made it active", port), startManager)
	default:
		e.note(faultIf(needed), "port", fmt.Sprintf("%s is %s", port, info.State), "check its cable, and that the switch's port is enabled")
	}
	return false
}

// checkSubnet reports whether the port's subnet manager answers.
func (e *examination) checkSubnet(ctx context.Context, port *hermon.Port, wanted []ib.PKey) bool {
	info := port.Info()
	if info.RoCE {
		e.ok("subnet manager", "%s is a RoCE port, which has none, and no partitions", port)
		return true
	}
	// With nothing asked for, any partition of any port may be the one that is meant.
	needed := len(wanted) > 0 || len(e.wanted) == 0
	inspector, err := subnet.Inspect(ctx, port)
	if err != nil {
		e.note(faultIf(needed), "device files", err.Error(), "run `modprobe ib_umad`, and give a container all of /dev/infiniband")
		return false
	}
	defer inspector.Close()
	if err := inspector.Ping(); errors.Is(err, subnet.ErrNoAnswer) {
		e.note(faultIf(needed), "subnet manager", fmt.Sprintf("none answers on %s at LID %d, so no new path or group can be had", port, port.Info().SMLID), startManager)
		return false
	} else if err != nil {
		e.note(faultIf(needed), "subnet manager", err.Error(), "read the subnet manager's log")
		return false
	}
	e.ok("subnet manager", "answers on %s at LID %d", port, port.Info().SMLID)

	for _, pkey := range wanted {
		e.checkPartition(inspector, port, pkey, true)
	}
	for _, entry := range info.Memberships() {
		// A table may hold a partition twice, and a limited entry is usual for the default one.
		if entry.IsFull() && !slices.Contains(wanted, entry) {
			e.checkPartition(inspector, port, entry, len(e.wanted) == 0)
		}
	}
	return true
}

func (e *examination) checkPartition(inspector *subnet.Inspector, port *hermon.Port, pkey ib.PKey, needed bool) {
	info := port.Info()
	_, entry, isMember := info.FindPKey(pkey)
	var finding Finding
	if !isMember {
		finding = Finding{Fault, "partition", fmt.Sprintf("%s is not a member of %s; it has %v", port, pkey, info.Memberships()), admit(guidOf(port), pkey)}
	} else if group, exists, err := inspector.Broadcast(pkey); err != nil {
		finding = Finding{Fault, "broadcast group", fmt.Sprintf("%s on %s: %v", pkey, port, err), "read the subnet manager's log"}
	} else {
		finding = judgeGroup(fmt.Sprintf("%s on %s", pkey, port), info, group, exists)
	}
	if finding.Level == Fault {
		e.explained[partition.Key{GUID: guidOf(port), PKey: pkey}] = true
		finding.Level = faultIf(needed)
	}
	if isMember && !entry.IsFull() {
		e.note(Warning, "partition", fmt.Sprintf("%s is a limited member of %s, so its pods reach full members only, and not each other", port, pkey), admit(guidOf(port), pkey))
	}
	e.findings = append(e.findings, finding)
}

// judgeGroup compares a broadcast group with what the port can join.
func judgeGroup(name string, port hermon.PortInfo, group subnet.Group, exists bool) Finding {
	const (
		check  = "broadcast group"
		where  = " on the partition's line in partitions.conf, and restart the subnet manager"
		slower = "check the cable and the link's width and speed, or "
	)
	switch mbps := group.Address.Rate.Mbps(); {
	case !exists:
		return Finding{Warning, check, fmt.Sprintf("%s has none, so the first agent makes one with MTU %d", name, group.MTU.Bytes()), "put the flag ipoib" + where}
	case group.MTU > port.MTU:
		detail := fmt.Sprintf("%s has MTU %d, above the port's %d", name, group.MTU.Bytes(), port.MTU.Bytes())
		return Finding{Fault, check, detail, fmt.Sprintf("raise the MTU of the switch's port, or put mtu=%d%s", port.MTU, where)}
	case mbps > port.Mbps:
		detail := fmt.Sprintf("%s needs %s, and the port runs at %s", name, gbps(mbps), gbps(port.Mbps))
		return Finding{Fault, check, detail, fmt.Sprintf("%sput rate=%d%s", slower, fastestWithin(port.Mbps), where)}
	default:
		return Finding{OK, check, fmt.Sprintf("%s has MTU %d, %s and Q_Key %s", name, group.MTU.Bytes(), gbps(mbps), group.QKey), ""}
	}
}

func fastestWithin(mbps int) (best ib.Rate) {
	const codes = 1 << 6
	for rate := range ib.Rate(codes) {
		if rate.Mbps() <= mbps && rate.Mbps() > best.Mbps() {
			best = rate
		}
	}
	return best
}

// admit returns the remedy for a port that is no full member. OpenSM merges entries
// with one P_Key, so the line is right whether or not the partition exists.
func admit(guid ib.GUID, pkey ib.PKey) string {
	return fmt.Sprintf("append `p%04x=%s, ipoib : %#x=full;` to the subnet manager's partitions.conf, and send it SIGHUP", uint16(pkey), pkey, uint64(guid))
}

func gbps(mbps int) string { return fmt.Sprint(float64(mbps)/1000, " Gb/s") }
