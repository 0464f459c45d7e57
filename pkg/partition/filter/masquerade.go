package filter

import (
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

var natTable = &nftables.Table{Name: tableName + "-nat", Family: nftables.TableFamilyINet}

// Masquerade gives the node's address to what comes from subnets and goes neither
// to a pod nor out of the link named inside. With no subnets, it stops doing so.
func (f *Filter) Masquerade(subnets []netip.Prefix, inside string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hidden, f.inside = subnets, inside
	return f.masquerade()
}

func (f *Filter) masquerade() error {
	f.dropTable(natTable)
	if len(f.hidden) == 0 {
		return f.flush()
	}
	rule := f.chain(nftables.Chain{
		Table: f.conn.AddTable(natTable), Name: "postrouting",
		Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	})
	rule(toPod, back)
	rule(meta(expr.MetaKeyOIFNAME).is([]byte(f.inside+"\x00")...), back)
	for _, subnet := range f.hidden {
		base := subnet.Masked().Addr()
		family := familyOf(base)
		// The node's own address is in the subnet too, and its loopback is no way out.
		rule(meta(expr.MetaKeyOIFNAME).isNot([]byte("lo\x00")...), meta(expr.MetaKeyNFPROTO).is(family.proto),
			family.sourceAddress().masked(net.CIDRMask(subnet.Bits(), base.BitLen()), expr.CmpOpEq, base.AsSlice()),
			phrase{&expr.Masq{}})
	}
	return f.flush()
}
