package offload

// A wirePacket is a received packet, parsed as far as coalescing needs.
type wirePacket struct {
	data        []byte
	transportAt int
	payloadAt   int
	ports       uint32
	protocol    uint8 // TCP or UDP, or 0 if the packet is of no flow that is merged
	flags       uint8 // TCP's
	mergeable   bool
}

func (p *wirePacket) parse(packet []byte) {
	p.data = packet
	ipLen := ipHeaderLen(packet)
	if ipLen == 0 {
		return
	}
	stated := statedLen(packet)
	if stated < ipLen || stated > len(packet) {
		return
	}
	p.data = packet[:stated]
	protocol, offset, fragment, ok := walk(p.data)
	if !ok {
		return
	}
	transport := p.data[offset:]
	headerLen := transportHeaderLen(protocol, transport)
	if headerLen == 0 {
		return
	}
	p.protocol, p.ports = protocol, be.Uint32(transport)
	p.transportAt, p.payloadAt = offset, offset+headerLen
	p.mergeable = !fragment && p.payloadAt < stated && p.payloadAt <= MaxHeaderLen
	if protocol == protoTCP {
		p.flags = transport[tcpFlags]
	} else if be.Uint16(transport[udpChecksum:]) == 0 || int(be.Uint16(transport[udpLength:])) != len(transport) {
		p.mergeable = false
	}
}

func (p *wirePacket) payload() []byte { return p.data[p.payloadAt:] }

func (p *wirePacket) endsRun() bool {
	return p.flags&(tcpFIN|tcpSYN|tcpRST|tcpPSH|tcpURG) != 0
}

// intact verifies the checksums, which the kernel will not do for a merged packet.
func (p *wirePacket) intact() bool {
	if isIPv4(p.data) && Checksum(p.data[:p.transportAt], 0) != 0xffff {
		return false
	}
	transport := p.data[p.transportAt:]
	return Checksum(transport, pseudoHeaderSum(addresses(p.data), p.protocol, len(transport), 0)) == 0xffff
}
