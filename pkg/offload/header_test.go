package offload

import (
	"bytes"
	"errors"
	"slices"
	"testing"
)

const ethernetLen = 14

func TestHeaderMatchesVirtio(t *testing.T) {
	encoded := []byte{1, 0x84, 86, 0, 0xb4, 0x07, 54, 0, 16, 0}
	h := Header{NeedsChecksum: true, ECN: true, GSO: GSOTCPv6, HeaderLen: 72, SegmentSize: 1972, ChecksumStart: 40, ChecksumOffset: 16}
	got := noise(HeaderLen)
	if h.Encode(got, ethernetLen); !bytes.Equal(got, encoded) {
		t.Errorf("encoded as %x, want %x", got, encoded)
	}
	var decoded Header
	h.HeaderLen = 0 // only a hint
	if err := decoded.Decode(encoded, ethernetLen); err != nil || decoded != h {
		t.Errorf("decoded as %+v, %v", decoded, err)
	}
	if err := decoded.Decode([]byte{2, 0, 9, 9, 9, 9, 9, 9, 9, 9}, ethernetLen); err != nil || decoded != (Header{}) {
		t.Errorf("DATA_VALID decoded as %+v, %v", decoded, err)
	}
	for want, b := range map[error][]byte{
		errShortHeader:    encoded[:9],
		errGSOType:        {1, 3, 0, 0, 1, 0, 34, 0, 6, 0},
		errChecksumOffset: {1, 0, 0, 0, 0, 0, 13, 0, 6, 0},
	} {
		if err := decoded.Decode(b, ethernetLen); !errors.Is(err, want) {
			t.Errorf("%x: got %v, want %v", b, err, want)
		}
	}
}

func TestCheckRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(h *Header, packet []byte)
		want  error
	}{
		"the other IP version":    {func(h *Header, _ []byte) { h.GSO = GSOTCPv6 }, errGSOType},
		"another protocol":        {func(_ *Header, p []byte) { p[ipv4Protocol] = protoUDP }, errGSOType},
		"an inner checksum":       {func(h *Header, _ []byte) { h.ChecksumStart += 50 }, errChecksumOffset},
		"no partial checksum":     {func(h *Header, _ []byte) { h.NeedsChecksum = false }, errChecksumOffset},
		"a fragment":              {func(_ *Header, p []byte) { p[ipv4Fragment] = moreFragments >> 8 }, errMalformed},
		"a short IP header":       {func(_ *Header, p []byte) { p[0] = 0x44 }, errMalformed},
		"a short TCP header":      {func(_ *Header, p []byte) { p[ipv4Len+tcpDataOffset] = 0x40 }, errMalformed},
		"a false length":          {func(_ *Header, p []byte) { p[ipv4Length+1]++ }, errLength},
		"empty segments":          {func(h *Header, _ []byte) { h.SegmentSize = 0 }, errSegments},
		"countless segments":      {func(h *Header, _ []byte) { h.SegmentSize = 1 }, errSegments},
		"oversized segments":      {func(h *Header, _ []byte) { h.SegmentSize = 65535 }, errSegments},
		"a checksum past the end": {func(h *Header, p []byte) { h.GSO, h.ChecksumOffset = GSONone, len(p)-ipv4Len-1 }, errChecksumOffset},
		"a checksum on the source": {
			func(h *Header, _ []byte) { h.GSO, h.ChecksumStart, h.ChecksumOffset = GSONone, ipv4Source, 0 }, errChecksumOffset,
		},
	} {
		h, packet := spec{payload: noise(20000)}.gso(1000)
		c.spoil(&h, packet)
		if err := h.Check(packet, len(packet)); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestChecksumCannotRewriteWhatWasFiltered(t *testing.T) {
	body := make([]byte, 80)
	plain := func(protocol uint8) []byte { return ipv6With(protocol, body...) }
	behind := func(extension uint8, header ...byte) []byte { return ipv6With(extension, append(header, body...)...) }
	dhcp := ipv6With(protoUDP, append([]byte{0, 68, 0, 67}, body...)...)
	for name, c := range map[string]struct {
		packet        []byte
		start, offset int // from the end of the fixed header
		fits          bool
	}{
		"ICMP's own":          {plain(protoICMPv6), 0, 2, true},
		"UDP's own":           {plain(protoUDP), 0, 6, true},
		"a tunnel's inner":    {plain(protoUDP), 50, 16, true},
		"behind options":      {behind(protoDestOptions, protoUDP, 0, 1, 4, 0, 0, 0, 0), 8, 6, true},
		"DHCP's own":          {dhcp, 0, 6, true},
		"a DHCP client's MAC": {dhcp, 0, 36, false},
		"the ICMP type":       {plain(protoICMPv6), 0, 0, false},
		"ND's target":         {plain(protoICMPv6), 0, 22, false},
		"a port":              {plain(protoUDP), 0, 2, false},
		"an extension header": {behind(protoDestOptions, protoUDP, 0, 1, 4, 0, 0, 0, 0), 0, 0, false},
		"a fragment's offset": {behind(protoFragment, protoICMPv6, 0, 0, 8, 0, 0, 0, 0), 0, 2, false},
	} {
		h := Header{NeedsChecksum: true, ChecksumStart: ipv6Len + c.start, ChecksumOffset: c.offset}
		if err := h.Check(c.packet, len(c.packet)); (err == nil) != c.fits {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestDHCPRequestsAreNotCutFromOnePacket(t *testing.T) {
	for port, want := range map[uint16]error{67: errGSOType, 69: nil} {
		h, packet := spec{udp: true, payload: noise(600)}.gso(300)
		be.PutUint16(packet[ipv4Len+2:], port)
		if err := h.Check(packet, len(packet)); !errors.Is(err, want) {
			t.Errorf("port %d: got %v, want %v", port, err, want)
		}
	}
}

func ipv6With(first uint8, extensions ...byte) []byte {
	packet := slices.Concat(spec{v6: true}.wire()[:ipv6Len], extensions)
	packet[ipv6Next] = first
	return packet
}

func TestTransport(t *testing.T) {
	later := spec{}.wire()
	later[ipv4Fragment+1] = 1
	for name, c := range map[string]struct {
		packet []byte
		offset int // of TCP, or 0 if not ok
	}{
		"IPv4 options":          {spec{options: true}.wire(), 28},
		"IPv4 options cut":      {spec{options: true}.wire()[:27], 0},
		"a later IPv4 fragment": {later, 0},
		"a chain":               {ipv6With(protoHopByHop, protoAuth, 0, 1, 4, 0, 0, 0, 0, protoTCP, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0), 60},
		"an extension cut":      {ipv6With(protoRouting, protoTCP, 1, 0, 0, 0, 0, 0, 0), 0},
		"a first IPv6 fragment": {ipv6With(protoFragment, protoTCP, 0, 0, 1, 0, 0, 0, 0), 48},
		"a later IPv6 fragment": {ipv6With(protoFragment, protoTCP, 0, 0, 8, 0, 0, 0, 0), 0},
		"nothing":               {nil, 0},
	} {
		protocol, offset, ok := Transport(c.packet)
		if ok != (c.offset != 0) || ok && (protocol != protoTCP || offset != c.offset) {
			t.Errorf("%s: got %d at %d, %t", name, protocol, offset, ok)
		}
	}
}
