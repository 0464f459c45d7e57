package fabric

import (
	"encoding/binary"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
)

// The RMPP header, which numbers the packets of a table.
const (
	rmppFlags, rmppSegment, rmppLength, rmppEnd = 26, 28, 32, 36
	rmppActive, rmppFirst, rmppLast             = 1, 2, 4

	saHeaderLen = ib.MADHeaderLen - rmppEnd
	segmentData = ib.MADLen - ib.MADHeaderLen
)

func (s *Switch) record(datagram *erf.Datagram) {
	if s.capture == nil {
		return
	}
	if err := s.capture.Write(time.Now(), datagram); err != nil {
		s.log.WithError(err).Error("Capture stopped")
		s.capture = nil
		s.table.SetCapturing(false)
	}
}

// recordTransfer records an answer of the subnet administrator. A table is
// delivered whole, but shown as the packets that would have carried it.
func (s *Switch) recordTransfer(datagram erf.Datagram) {
	whole := datagram.Payload
	if s.capture == nil || whole[rmppFlags]&rmppActive == 0 {
		s.record(&datagram)
		return
	}
	header, data := whole[:ib.MADHeaderLen], whole[ib.MADHeaderLen:]
	segments := max(1, (len(data)+segmentData-1)/segmentData)
	for i := range segments {
		packet := make([]byte, ib.MADLen)
		copy(packet, header)
		carried := copy(packet[ib.MADHeaderLen:], data[i*segmentData:])
		flags, length := byte(rmppActive), 0
		if i == 0 {
			flags, length = flags|rmppFirst, len(data)+segments*saHeaderLen
		}
		if i == segments-1 {
			flags, length = flags|rmppLast, carried+saHeaderLen
		}
		packet[rmppFlags] = flags
		binary.BigEndian.PutUint32(packet[rmppSegment:], uint32(i+1))
		binary.BigEndian.PutUint32(packet[rmppLength:], uint32(length))
		datagram.Payload = packet
		s.record(&datagram)
	}
}
