package sm

import "github.com/ib-cni/ib-cni/pkg/ib"

// responseTime is OpenSM's default, about a quarter of a second.
const responseTime = 16

// Handle answers one MAD from a port. Like OpenSM it says nothing, by returning
// nil, to what it does not understand. A table comes whole, as umad delivers it.
func (m *Manager) Handle(from ib.GUID, mad []byte) (response []byte) {
	// The kernel pads a short MAD, so no record below can be cut short.
	padded := make([]byte, ib.MADLen)
	copy(padded, mad)
	request, err := ib.ParseMAD(padded)
	requester := m.ports[from]
	if err != nil || len(mad) < ib.MADHeaderLen || requester == nil || !isServed(request) {
		return nil
	}
	switch request.Attribute {
	case ib.AttributeClassPortInfo:
		return serve(requester, request, ib.ParseClassPortInfo, classPortInfo)
	case ib.AttributePathRecord:
		return serve(requester, request, ib.ParsePathRecord, m.paths)
	case ib.AttributeMCMemberRecord:
		return serve(requester, request, ib.ParseMCMemberRecord, m.memberRecords)
	case ib.AttributeInformInfo:
		return serve(requester, request, ib.ParseInformInfo, m.subscribe)
	default:
		return nil
	}
}

func isServed(mad ib.MAD) bool {
	switch mad.Method {
	case ib.MethodGet, ib.MethodGetTable:
		return true
	case ib.MethodSet, ib.MethodDelete:
		return mad.Attribute == ib.AttributeMCMemberRecord || mad.Attribute == ib.AttributeInformInfo
	default:
		return false
	}
}

// A request is a MAD with its record read.
type request[R any] struct {
	from   *endPort
	method ib.Method
	mask   ib.ComponentMask
	record R
}

func (r request[R]) isQuery() bool { return r.method == ib.MethodGet || r.method == ib.MethodGetTable }

// differs reports whether a component counts and is not as it should be.
func differs[T comparable](mask, component ib.ComponentMask, asked, actual T) bool {
	return mask.Has(component) && asked != actual
}

// serve turns a handler's records or refusal into a MAD. A refusal echoes the request.
func serve[R interface{ Marshal() []byte }](from *endPort, mad ib.MAD, parse func([]byte) (R, error), handle func(request[R]) ([]R, ib.MADStatus)) []byte {
	record, err := parse(mad.Data)
	if err != nil {
		return nil
	}
	records, status := handle(request[R]{from, mad.Method, mad.ComponentMask, record})
	if status == ib.StatusOK && mad.Method == ib.MethodGet {
		if len(records) == 0 {
			status = ib.StatusNoRecords
		} else if len(records) > 1 {
			status = ib.StatusTooManyRecords
		}
	}
	mad.Method, mad.Status, mad.Stride = mad.Method.Response(), status, 0
	if status != ib.StatusOK {
		return mad.Marshal()
	}
	mad.Data = nil
	for _, record := range records {
		b := record.Marshal()
		mad.Stride = ib.RecordStride(len(b))
		mad.Data = append(append(mad.Data, b...), make([]byte, mad.Stride-len(b))...)
	}
	return mad.Marshal()
}

func classPortInfo(r request[ib.ClassPortInfo]) ([]ib.ClassPortInfo, ib.MADStatus) {
	if r.method != ib.MethodGet {
		return nil, ib.StatusInvalidRequest
	}
	return []ib.ClassPortInfo{{
		BaseVersion: 1, ClassVersion: 2, ResponseTime: responseTime,
		CapabilityMask: ib.CapabilityMulticast, CapabilityMask2: ib.Capability2SendOnlyFull,
		RedirectQPN: ib.ManagementQPN, RedirectQKey: ib.ManagementQKey,
	}}, ib.StatusOK
}
