package filter

import (
	"fmt"

	"github.com/cilium/ebpf/btf"
)

// A place is where a member is in its struct.
type place btf.Bits

func (p place) bytes() int16 { return int16(p / 8) }
func (p place) bits() int32  { return int32(p % 8) }

// A kernelLayout says where the running kernel keeps what the checksum guard reads.
type kernelLayout struct {
	summed, checksumStart, checksumOffset, networkHeader, transportHeader place
	inLink, linkName                                                      place
}

func loadKernelLayout() (at kernelLayout, err error) {
	types, err := btf.LoadKernelSpec()
	if err != nil {
		return at, err
	}
	for name, members := range map[string]map[string]*place{
		"sk_buff": {
			"ip_summed": &at.summed, "csum_start": &at.checksumStart, "csum_offset": &at.checksumOffset,
			"network_header": &at.networkHeader, "transport_header": &at.transportHeader,
		},
		"nf_hook_state": {"in": &at.inLink},
		"net_device":    {"name": &at.linkName},
	} {
		var whole *btf.Struct
		if err := types.TypeByName(name, &whole); err != nil {
			return at, err
		}
		if locate(whole, 0, members); len(members) > 0 {
			return at, fmt.Errorf("this kernel's struct %s lacks %d of the members that are needed", name, len(members))
		}
	}
	return at, nil
}

// locate fills in the wanted members that it finds, within nameless ones too, and takes
// them off the list.
func locate(within btf.Type, start place, wanted map[string]*place) {
	var members []btf.Member
	switch within := within.(type) {
	case *btf.Struct:
		members = within.Members
	case *btf.Union:
		members = within.Members
	}
	for _, member := range members {
		if found := wanted[member.Name]; found != nil {
			*found = start + place(member.Offset)
			delete(wanted, member.Name)
		} else if member.Name == "" {
			locate(member.Type, start+place(member.Offset), wanted)
		}
	}
}
