package sm

import (
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	maxSubscriptions = 64 // for each port

	// Traps about violated keys are for holders of the SM_Key only.
	firstSecurityTrap, lastSecurityTrap ib.Trap = 256, 259
)

// A Report is a MAD that the SA sends unasked, once.
type Report struct {
	To  ib.GUID
	MAD []byte
}

// TakeReports returns the Reports that have come due since the last call.
func (m *Manager) TakeReports() []Report {
	reports := m.reports
	m.reports = nil
	return reports
}

// subscribe stores the QPN that the request came from. To end a subscription, a
// client must name that QPN and repeat all the rest.
func (m *Manager) subscribe(r request[ib.InformInfo]) ([]ib.InformInfo, ib.MADStatus) {
	if r.method != ib.MethodSet {
		return nil, ib.StatusUnsupportedAttribute
	}
	info, port := r.record, r.from
	if info.Generic && info.Trap >= firstSecurityTrap && info.Trap <= lastSecurityTrap {
		return nil, ib.StatusInvalidRequest
	}
	if info.Subscribe {
		info.QPN = ib.ManagementQPN
	}
	info.Subscribe = true
	at := slices.Index(port.subscriptions, info)
	switch {
	case !r.record.Subscribe && at >= 0:
		port.subscriptions = slices.Delete(port.subscriptions, at, at+1)
	case !r.record.Subscribe || !m.seesIssuers(port, info):
		return nil, ib.StatusInvalidRequest
	case at >= 0:
	case len(port.subscriptions) == maxSubscriptions:
		return nil, ib.StatusNoResources
	default:
		port.subscriptions = append(port.subscriptions, info)
	}
	return []ib.InformInfo{r.record}, ib.StatusOK
}

// seesIssuers reports whether port may hear from all that a subscription names.
// The GID is an issuer's, so one cannot subscribe to a single group.
func (m *Manager) seesIssuers(port *endPort, info ib.InformInfo) bool {
	if info.GID != (ib.GID{}) {
		issuer := m.ports[info.GID.GUID()]
		return issuer != nil && port.sees(issuer)
	}
	for _, issuer := range m.ports {
		if issuer.LID >= info.FirstLID && issuer.LID <= max(info.FirstLID, info.LastLID) && !port.sees(issuer) {
			return false
		}
	}
	return true
}

// notify tells the subscribers in the group's partition.
func (m *Manager) notify(trap ib.Trap, g *group) {
	notice := ib.Notice{
		Generic: true, Type: ib.NoticeSubnetManagement, Producer: ib.ProducerClassManager,
		Trap: trap, IssuerLID: LID, GID: g.MGID,
	}
	for _, port := range m.sortedPorts() {
		for _, info := range port.subscriptions {
			if asksFor(info, notice) && port.isIn(g.PKey) {
				m.reportTID++
				mad := ib.MAD{Method: ib.MethodReport, TID: m.reportTID, Attribute: ib.AttributeNotice, Data: notice.Marshal()}
				m.reports = append(m.reports, Report{To: port.GUID, MAD: mad.Marshal()})
			}
		}
	}
}

func asksFor(info ib.InformInfo, notice ib.Notice) bool {
	return info.Generic && info.GID == ib.GID{} &&
		(info.FirstLID == ib.AnyLID || info.FirstLID <= notice.IssuerLID && notice.IssuerLID <= info.LastLID) &&
		(info.Type == ib.AnyNoticeType || info.Type == notice.Type) &&
		(info.Trap == ib.AnyTrap || info.Trap == notice.Trap) &&
		(info.Producer == ib.AnyProducer || info.Producer == notice.Producer)
}
