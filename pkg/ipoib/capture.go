package ipoib

import (
	"context"
	"encoding/binary"
	"io"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const (
	// linkTypeIPoIB has 40 bytes laid out like a global route header, with the source
	// QPN in place of the length, and then the encapsulation header.
	linkTypeIPoIB = 242
	// MaxSnapLen is the longest record that capture readers take.
	MaxSnapLen = datapath.MaxSnapLen
)

// Capture writes what crosses the fabric to out as a pcap file, up to snapLen bytes
// of each packet, until ctx ends. It returns how many packets it missed because out
// was slow. Frames on connections are as the pods' kernels made them: not cut into
// segments, and without checksums.
func (in *Instance) Capture(ctx context.Context, out io.Writer, snapLen int) (missed uint64, err error) {
	return in.tap.Capture(ctx, in.ctx.Done(), out, linkTypeIPoIB, max(snapLen, datagramPayloadAt))
}

// capture notes a packet that is head followed by rest. A unicast datagram does not
// tell its sender's GID, which then stays zero.
func capture(t *datapath.Tap, from LinkAddr, to ib.GID, kind etherType, head []byte, rest ...[]byte) {
	header := [datagramPayloadAt + offload.JumboOptionLen + ipv6HeaderLen]byte{6 << 4}
	binary.BigEndian.PutUint32(header[4:], uint32(from.QPN))
	copy(header[8:], from.GID[:])
	copy(header[24:], to[:])
	putEncapsulation(header[ib.GRHLen:], kind)
	if kind == typeIPv6 && len(head) >= ipv6HeaderLen {
		length := len(head)
		for _, part := range rest {
			length += len(part)
		}
		// Without the option, Wireshark calls a packet above 64 KiB malformed.
		ip := header[datagramPayloadAt:]
		copy(ip[offload.JumboOptionLen:], head)
		if offload.AddJumboOption(&offload.Header{GSO: offload.GSOTCPv6}, ip, length) == 0 {
			t.Add(header[:], head[ipv6HeaderLen:], rest...)
			return
		}
	}
	t.Add(header[:datagramPayloadAt], head, rest...)
}
