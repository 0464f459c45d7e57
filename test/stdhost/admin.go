package stdhost

import (
	"fmt"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The components of the requests that Linux sends.
const (
	joinBroadcastMask ib.ComponentMask = 0x10083
	joinMask          ib.ComponentMask = 0x173f7
	leaveMask         ib.ComponentMask = 0x10003
	pathMask          ib.ComponentMask = 0x340c
)

const (
	adminTimeout  = 3 * time.Second
	adminAttempts = 5
)

// An admin puts one question at a time to the subnet administrator.
type admin struct {
	port    *hermon.Port
	pkey    ib.PKey
	channel hermon.SAChannel
	answers chan ib.MAD

	mu  sync.Mutex
	tid uint32
}

func openAdmin(port *hermon.Port, pkey ib.PKey) (*admin, error) {
	channel, err := port.OpenSA()
	if err != nil {
		return nil, err
	}
	a := &admin{port: port, pkey: pkey.Full(), channel: channel, answers: make(chan ib.MAD, adminAttempts)}
	go a.listen()
	return a, nil
}

func (a *admin) listen() {
	for {
		raw, _, err := a.channel.Receive()
		if err != nil {
			return
		}
		if mad, err := ib.ParseMAD(raw); err == nil && mad.Method.IsResponse() {
			select {
			case a.answers <- mad:
			default:
			}
		}
	}
}

func (a *admin) ask(request ib.MAD) ([]byte, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	index, _, err := a.port.PKeyFor(ib.DefaultPKey)
	if err != nil {
		return nil, err
	}
	info := a.port.Info()
	to := hermon.MADAddress{DLID: info.SMLID, SL: info.SMSL, QPN: ib.ManagementQPN, QKey: ib.ManagementQKey, PKeyIndex: index}
	for range adminAttempts {
		a.tid++
		request.TID = uint64(a.tid)
		if err := a.channel.Send(to, request.Marshal(), adminTimeout); err != nil {
			return nil, err
		}
		if answer, ok := a.await(); ok {
			return answer.Data, answer.Status.Err()
		}
	}
	return nil, fmt.Errorf("the subnet administrator does not answer %s %s", request.Method, request.Attribute)
}

func (a *admin) await() (_ ib.MAD, ok bool) {
	for timeout := time.After(adminTimeout); ; {
		select {
		case answer := <-a.answers:
			if uint32(answer.TID) == a.tid {
				return answer, true
			}
		case <-timeout:
			return ib.MAD{}, false
		}
	}
}

func (a *admin) changeMembership(method ib.Method, mask ib.ComponentMask, record ib.MCMemberRecord) (ib.MCMemberRecord, error) {
	record.PortGID = a.port.Info().GID
	data, err := a.ask(ib.MAD{Method: method, Attribute: ib.AttributeMCMemberRecord, ComponentMask: mask, Data: record.Marshal()})
	if err != nil {
		return record, fmt.Errorf("%s of group %s: %w", method, record.MGID, err)
	}
	return ib.ParseMCMemberRecord(data)
}

func (a *admin) joinBroadcast() (ib.MCMemberRecord, error) {
	return a.changeMembership(ib.MethodSet, joinBroadcastMask, ib.MCMemberRecord{MGID: MGID(a.pkey, limitedBroadcast), PKey: a.pkey, JoinState: ib.JoinFull})
}

// join creates the group, if need be, in the image of the broadcast group.
func (a *admin) join(like ib.MCMemberRecord, mgid ib.GID, state ib.JoinState) (ib.MCMemberRecord, error) {
	like.MGID, like.MLID, like.JoinState = mgid, 0, state
	like.MTUSelector, like.RateSelector = ib.SelectExactly, ib.SelectExactly
	return a.changeMembership(ib.MethodSet, joinMask, like)
}

func (a *admin) leave(mgid ib.GID) error {
	_, err := a.changeMembership(ib.MethodDelete, leaveMask, ib.MCMemberRecord{MGID: mgid, JoinState: ib.JoinFull})
	return err
}

func (a *admin) findPath(to ib.GID, trafficClass uint8) (ib.PathRecord, error) {
	record := ib.PathRecord{DGID: to, SGID: a.port.Info().GID, PKey: a.pkey, NumPaths: 1, TrafficClass: trafficClass}
	data, err := a.ask(ib.MAD{Method: ib.MethodGet, Attribute: ib.AttributePathRecord, ComponentMask: pathMask, Data: record.Marshal()})
	if err != nil {
		return record, fmt.Errorf("find the path to %s: %w", to, err)
	}
	return ib.ParsePathRecord(data)
}
