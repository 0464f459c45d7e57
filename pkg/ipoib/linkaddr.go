package ipoib

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const linkAddrLen = 20

// A LinkAddr is an IPoIB hardware address: a queue pair on a port.
type LinkAddr struct {
	QPN ib.QPN `json:"qpn"`
	GID ib.GID `json:"gid"`
}

// parseLinkAddr ignores the flags, which vendors' drivers set in many ways.
func parseLinkAddr(b []byte) LinkAddr {
	return LinkAddr{QPN: ib.QPN(binary.BigEndian.Uint32(b)) & ib.MulticastQPN, GID: ib.GID(b[4:linkAddrLen])}
}

// appendTo sets no flag. A kernel that saw the RC flag would try for ever to
// connect to a listener that user space cannot have.
func (a LinkAddr) appendTo(b []byte) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(a.QPN)), a.GID[:]...)
}

// isUnicast reports whether datagrams may be sent to a.
func (a LinkAddr) isUnicast() bool {
	return a.QPN > ib.ManagementQPN && a.QPN < ib.MulticastQPN && !a.GID.IsMulticast() && a.GID != ib.GID{}
}

func (a LinkAddr) compare(other LinkAddr) int {
	return cmp.Or(bytes.Compare(a.GID[:], other.GID[:]), cmp.Compare(a.QPN, other.QPN))
}

func (a LinkAddr) String() string {
	return fmt.Sprintf("port GUID %s, QPN %s", a.GID.GUID(), a.QPN)
}
