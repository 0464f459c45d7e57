package sm

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const maxScope ib.Scope = 0xf

var errUnknownFlag = errors.New("unknown flag: use mtu=, rate=, sl=, scope=, Q_Key=, TClass=, FlowLabel=")

// groupFlags are the parameters that a partitions file gives a group.
type groupFlags struct {
	mtu          ib.MTU
	rate         ib.Rate
	sl           ib.SL
	qkey         ib.QKey
	trafficClass uint8
	flowLabel    uint32
	scopes       uint16 // one bit for each
}

var defaultGroupFlags = groupFlags{mtu: ib.MTU2048, rate: ib.Rate10Gbps}

// set tries the names in OpenSM's order, which settles short abbreviations.
func (f *groupFlags) set(name, text string) error {
	value, isNumber := parseNumber(text)
	within := func(low, high uint64, want string) error {
		if !isNumber || value < low || value > high {
			return fmt.Errorf("the value must be %s, with a comma before the next flag", want)
		}
		return nil
	}
	switch {
	case abbreviates(name, "mtu"):
		f.mtu = ib.MTU(value)
		return within(1, 5, "a code from 1 to 5 (4 is 2048 bytes, 5 is 4096)")
	case abbreviates(name, "rate"):
		f.rate = ib.Rate(value)
		return within(2, 24, "a code from 2 to 24 (3 is 10 Gb/s, 7 is 40, 16 is 100)")
	case abbreviates(name, "scope"):
		f.scopes |= 1 << value
		return within(1, uint64(maxScope), "from 1 to 15 (2 is link-local)")
	case abbreviates(name, "Q_Key"):
		f.qkey = ib.QKey(value)
		return within(0, math.MaxUint32, "from 0 to 0xffffffff")
	case abbreviates(name, "TClass"):
		f.trafficClass = uint8(value)
		return within(0, math.MaxUint8, "from 0 to 255")
	case abbreviates(name, "sl"):
		f.sl = ib.SL(value)
		return within(0, 15, "from 0 to 15")
	case abbreviates(name, "FlowLabel"):
		f.flowLabel = uint32(value)
		return within(0, 0xfffff, "from 0 to 0xfffff")
	}
	return errUnknownFlag
}

// broadcastGroup is link-local whatever scope= says, as in OpenSM. An mgid= line
// makes one of another scope.
func (f groupFlags) broadcastGroup(pkey ib.PKey) ib.MCMemberRecord {
	return f.group(ib.BroadcastMGID(pkey, ib.ScopeLink), pkey, ib.ScopeLink)
}

func (f groupFlags) group(mgid ib.GID, pkey ib.PKey, scope ib.Scope) ib.MCMemberRecord {
	mgid[1] = mgid[1]&0xf0 | byte(scope)
	record := ib.MCMemberRecord{
		MGID: mgid, PKey: pkey, QKey: f.qkey, MTU: f.mtu, Rate: f.rate, Lifetime: subnetTimeout,
		SL: f.sl, TrafficClass: f.trafficClass, FlowLabel: f.flowLabel, Scope: scope, JoinState: ib.JoinFull,
	}
	if _, isIP := mgid.IPoIBPartition(); isIP {
		record.QKey = cmp.Or(f.qkey, ib.IPoIBQKey)
	}
	if scope != ib.ScopeLink {
		record.HopLimit = math.MaxUint8
	}
	return record
}

// readGroup reads an mgid= item, whose flags take up the rest of the line.
func (p *parser) readGroup(name, flagList string) error {
	var mgid ib.GID
	if mgid.UnmarshalText([]byte(name)) != nil || !isValidMGID(mgid) {
		return errors.New("not a multicast GID: write it like ff12:401b::1")
	}
	e := p.entry
	flags := e.flags
	flags.trafficClass = 0 // the one flag that OpenSM does not pass on
	for item := range strings.SplitSeq(flagList, ",") {
		if flag, value, hasValue := cutValue(item); flag != "" || hasValue {
			if err := flags.set(flag, value); errors.Is(err, errUnknownFlag) {
				return fmt.Errorf("%w, and put ports and further groups on lines of their own", err)
			} else if err != nil {
				return err
			}
		}
	}
	if pkey, isIP := mgid.IPoIBPartition(); isIP {
		if pkey != 0 && pkey != e.pkey && mgid != ib.BroadcastMGID(ib.DefaultPKey, ib.ScopeLink) {
			return fmt.Errorf("the group names P_Key %s: write 0 or %x as its third field", pkey, uint16(e.pkey))
		}
		if flags.mtu != e.flags.mtu || flags.rate != e.flags.rate {
			return fmt.Errorf("an IP group must have its partition's mtu=%d and rate=%d: leave them out", e.flags.mtu, e.flags.rate)
		}
		binary.BigEndian.PutUint16(mgid[4:], uint16(e.pkey))
	}
	if p.hasGroup(mgid) {
		return nil
	}
	scopes := cmp.Or(flags.scopes, 1<<ib.ScopeLink)
	for scope := range maxScope + 1 {
		if scopes&(1<<scope) == 0 {
			continue
		}
		if err := p.addGroup(flags.group(mgid, e.pkey, scope)); err != nil {
			return err
		}
	}
	return nil
}

// addGroup keeps the first definition of a group.
func (p *parser) addGroup(record ib.MCMemberRecord) error {
	if p.hasGroup(record.MGID) {
		return nil
	}
	if broadcast, needsOne := broadcastOf(record.MGID); needsOne && !p.hasGroup(broadcast) {
		return fmt.Errorf("an IP group needs the broadcast group of its scope: add the ipoib flag, or put mgid=%s,scope=%d above it", broadcast, record.Scope)
	}
	if len(p.groups) == MaxGroups {
		return fmt.Errorf("the fabric has room for %d groups: define fewer", MaxGroups)
	}
	p.groups = append(p.groups, record)
	return nil
}
