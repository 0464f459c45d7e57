package subnet

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// saGUID is the well-known name by which a virtual function reaches the SA.
const saGUID ib.GUID = 0x0200000000000002

func saAddress(port Port) (hermon.MADAddress, error) {
	info := port.Info()
	index, _, found := info.FindPKey(ib.DefaultPKey)
	if !found {
		return hermon.MADAddress{}, notMember(port, ib.DefaultPKey)
	}
	to := hermon.MADAddress{
		DLID: info.SMLID, SL: info.SMSL,
		QPN: ib.ManagementQPN, QKey: ib.ManagementQKey, PKeyIndex: index,
	}
	if info.NeedsGRH {
		to.Global, to.DGID = true, ib.NewGID(info.GID.SubnetPrefix(), saGUID)
	}
	return to, nil
}

func redirectAddress(info hermon.PortInfo, record []byte) (hermon.MADAddress, error) {
	r, err := ib.ParseClassPortInfo(record)
	if err != nil {
		return hermon.MADAddress{}, err
	}
	index, _, found := info.FindPKey(r.RedirectPKey)
	if !found || !isUnicast(r.RedirectLID) {
		return hermon.MADAddress{}, fmt.Errorf("the port cannot reach LID %#x in partition %s", r.RedirectLID, r.RedirectPKey)
	}
	to := hermon.MADAddress{
		DLID: r.RedirectLID, SL: r.RedirectSL,
		QPN: r.RedirectQPN, QKey: r.RedirectQKey, PKeyIndex: index,
	}
	switch {
	case r.RedirectGID != ib.GID{}:
		to.Global, to.DGID, to.HopLimit = true, r.RedirectGID, routedHopLimit
		to.FlowLabel, to.TrafficClass = r.RedirectFlowLabel, r.RedirectTrafficClass
	case info.NeedsGRH:
		to.Global, to.DGID = true, ib.NewGID(info.GID.SubnetPrefix(), saGUID)
	}
	return to, nil
}

func isUnicast(lid ib.LID) bool { return lid != 0 && lid < ib.FirstMulticastLID }

func notMember(port Port, pkey ib.PKey) error {
	info := port.Info()
	return fmt.Errorf("%s is %w %s (it has %v): add GUID %s to it in the subnet manager's partitions.conf",
		port, hermon.ErrNoPKey, pkey.Full(), info.Memberships(), info.GID.GUID())
}

// checkPartition spares the SA a request that it would refuse without a reason.
func checkPartition(port Port, pkey ib.PKey) error {
	if err := checkActive(port); err != nil {
		return err
	}
	if info := port.Info(); !inPartition(info, pkey) {
		return notMember(port, pkey)
	}
	return nil
}

func inPartition(info hermon.PortInfo, pkey ib.PKey) bool {
	_, _, found := info.FindPKey(pkey)
	return found || info.RoCE && pkey.IsValid()
}
