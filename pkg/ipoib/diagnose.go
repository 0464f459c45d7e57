package ipoib

import (
	"context"
	"fmt"
	"net/netip"
	"time"
)

const (
	diagnoseTries = 5
	diagnoseWait  = 200 * time.Millisecond
	// optionExperimental is an ND option that hosts skip (RFC 4727).
	optionExperimental = 253
)

// ProbePeer finds the host with an address and has it answer a datagram of the
// full MTU. The question is ARP or ND with padding, so any IPoIB host answers it,
// and the instance needs no address of its own. The error names the step that failed.
func (in *Instance) ProbePeer(ctx context.Context, addr netip.Addr) (LinkAddr, error) {
	answers := make(chan LinkAddr, 1)
	if _, busy := in.awaited.LoadOrStore(addr, answers); busy {
		return LinkAddr{}, fmt.Errorf("%s is being probed already", addr)
	}
	defer in.awaited.Delete(addr)
	exchange := func(ask func()) (LinkAddr, bool) {
		for range diagnoseTries {
			ask()
			select {
			case holder := <-answers:
				return holder, true
			case <-time.After(diagnoseWait):
			}
		}
		return LinkAddr{}, false
	}

	holder, found := exchange(func() { in.sendProbe(addr) })
	if !found {
		return holder, fmt.Errorf("no other host of partition %s answers for %s: check the address, and that one of the two ports is a full member", in.config.PKey, addr)
	}
	path, err := in.engine.Subnet.Path(ctx, in.config.PKey, holder.GID)
	if err != nil {
		return holder, err
	}
	if path.MTU < in.link.Load().broadcast.MTU {
		return holder, fmt.Errorf("the path to %s has MTU %d, less than the broadcast group's: lower mtu= in partitions.conf", holder, path.MTU.Bytes())
	}
	sleep(ctx, diagnoseWait) // for late answers to the small probes
	select {
	case <-answers:
	default:
	}
	l := in.lanes[0]
	if _, found = exchange(func() { l.do(func() { l.askAtFullSize(addr, holder) }) }); !found {
		return holder, fmt.Errorf("%s answers small packets but not those of %d bytes: check the MTU of the switch ports on the way", holder, in.MTU())
	}
	return holder, nil
}

func (l *lane) askAtFullSize(addr netip.Addr, holder LinkAddr) {
	kind, question := typeARP, make([]byte, l.link.mtu())
	if addr.Is4() {
		copy(question, ipoibARP.marshal(arpMessage{arpRequest, l.link.address.appendTo(nil), netip.IPv4Unspecified(), addr}))
	} else {
		m := newNeighbourMessage(neighbourSolicitation, 0, netip.IPv6Unspecified(), solicitedNode(addr), addr, nil)
		for ipv6HeaderLen+len(m.body)+8 <= len(question) {
			m.body = append(m.body, optionExperimental, 1, 0, 0, 0, 0, 0, 0)
		}
		kind = typeIPv6
		copy(question, ipoibND.marshal(m))
	}
	if p := l.peerAt(holder); p != nil {
		l.compose(MAC{}, agentMAC, kind, question, func(packet *packet) { l.sendTo(&p.destination, packet) })
	}
}

// noteAnswer tells ProbePeer who has spoken for an address.
func (in *Instance) noteAnswer(addr netip.Addr, holder LinkAddr) {
	if answers, awaited := in.awaited.Load(addr); awaited {
		select {
		case answers.(chan LinkAddr) <- holder:
		default:
		}
	}
}
