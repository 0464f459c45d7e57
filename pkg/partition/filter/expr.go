package filter

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A phrase is part of a rule. A rule ends early at a test that fails, and at a
// field that the packet does not have.
type phrase []expr.Any

// A field loads part of a packet into a register.
type field func(register uint32) expr.Any

// Tests use the first register, and the second half of a set's key follows on.
const (
	first  = unix.NFT_REG32_00
	second = unix.NFT_REG32_01
)

func meta(key expr.MetaKey) field {
	return func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }
}

func payload(base expr.PayloadBase, offset, length uint32) field {
	return func(register uint32) expr.Any {
		return &expr.Payload{Base: base, Offset: offset, Len: length, DestRegister: register}
	}
}

func ethernet(offset, length uint32) field { return payload(expr.PayloadBaseLLHeader, offset, length) }

func network(offset, length uint32) field {
	return payload(expr.PayloadBaseNetworkHeader, offset, length)
}

func transport(offset, length uint32) field {
	return payload(expr.PayloadBaseTransportHeader, offset, length)
}

// fragmentHeader is part of IPv6's, wherever that is among the extension headers.
func fragmentHeader(offset, length uint32) field {
	return func(register uint32) expr.Any {
		return &expr.Exthdr{Op: expr.ExthdrOpIpv6, Type: unix.IPPROTO_FRAGMENT, Offset: offset, Len: length, DestRegister: register}
	}
}

func compare(op expr.CmpOp, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: first, Data: value}
}

// is and isNot look at as many bytes as value has.
func (f field) is(value ...byte) phrase    { return phrase{f(first), compare(expr.CmpOpEq, value)} }
func (f field) isNot(value ...byte) phrase { return phrase{f(first), compare(expr.CmpOpNeq, value)} }

// exists holds if the packet has a one-byte field, whatever its value.
func (f field) exists() phrase { return phrase{f(first), compare(expr.CmpOpGte, []byte{0})} }

func (f field) masked(mask []byte, op expr.CmpOp, value []byte) phrase {
	and := &expr.Bitwise{SourceRegister: first, DestRegister: first, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
	return phrase{f(first), and, compare(op, value)}
}

func (f field) hasAnyOf(bits ...byte) phrase {
	return f.masked(bits, expr.CmpOpNeq, make([]byte, len(bits)))
}

// in and notIn look for a port paired with the field.
func (f field) in(set string, port field) phrase {
	return phrase{port(first), f(second), &expr.Lookup{SourceRegister: first, SetName: set}}
}

func (f field) notIn(set string, port field) phrase {
	return phrase{port(first), f(second), &expr.Lookup{SourceRegister: first, SetName: set, Invert: true}}
}

var (
	accept = phrase{&expr.Verdict{Kind: expr.VerdictAccept}}
	back   = phrase{&expr.Verdict{Kind: expr.VerdictReturn}}
)

func drop(reason Reason) phrase {
	return phrase{&expr.Objref{Type: unix.NFT_OBJECT_COUNTER, Name: string(reason)}, &expr.Verdict{Kind: expr.VerdictDrop}}
}

func call(chain string) phrase { return phrase{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }
func goTo(chain string) phrase { return phrase{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

// chain adds a chain to the batch, and returns the function that appends its rules.
func (f *Filter) chain(chain nftables.Chain) (rule func(...phrase)) {
	if chain.Table == nil {
		chain.Table = f.table
	}
	f.conn.AddChain(&chain)
	return func(phrases ...phrase) {
		f.conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: &chain, Exprs: slices.Concat(phrases...)})
	}
}

func (f *Filter) subchain(name string) func(...phrase) { return f.chain(nftables.Chain{Name: name}) }

// hook adds a chain that runs before connection tracking, and accepts by default.
func (f *Filter) hook(name string, at *nftables.ChainHook) func(...phrase) {
	return f.chain(nftables.Chain{Name: name, Type: nftables.ChainTypeFilter, Hooknum: at, Priority: nftables.ChainPriorityRaw})
}
