// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Linux lets only a program with such a licence read its structures.

package filter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
)

// A ChecksumGuard stops routed pods' packets whose checksum is pending, and aimed at an
// address, a port or an ICMP type. The host would write it there after the source filter
// has run, on fragmenting the packet or sending it out of a card. nftables cannot see that.
type ChecksumGuard struct {
	dropped  *ebpf.Map
	teardown undo.Stack
}

// GuardChecksums guards the calling thread's namespace until Close.
func GuardChecksums() (_ *ChecksumGuard, err error) {
	g := new(ChecksumGuard)
	defer g.teardown.UnwindOnError(&err)
	layout, err := loadKernelLayout()
	if err != nil {
		return nil, err
	}
	if g.dropped, err = ebpf.NewMap(&ebpf.MapSpec{Name: "ib_cni_checksum", Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1}); err != nil {
		return nil, err
	}
	g.teardown.Push(g.dropped.Close)
	for family, headerLen := range map[link.NetfilterProtocolFamily]int32{link.NetfilterProtoIPv4: 20, link.NetfilterProtoIPv6: 40} {
		if err := g.attach(family, g.program(layout, headerLen)); err != nil {
			return nil, fmt.Errorf("attach a netfilter BPF program: %w", err)
		}
	}
	return g, nil
}

func (g *ChecksumGuard) attach(family link.NetfilterProtocolFamily, instructions asm.Instructions) error {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "ib_cni_checksum", Type: ebpf.Netfilter, AttachType: ebpf.AttachNetfilter, License: "Dual BSD/GPL", Instructions: instructions,
	})
	if err != nil {
		return err
	}
	defer program.Close()
	// A program shares its priority with no other hook, and in an upgrade there are two of these.
	for priority := int32(-290); ; priority++ {
		hook, err := link.AttachNetfilter(link.NetfilterOptions{Program: program, ProtocolFamily: family, Hook: link.NetfilterInetForward, Priority: priority})
		if err == nil {
			g.teardown.Push(hook.Close)
		}
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
	}
}

func (g *ChecksumGuard) program(at kernelLayout, headerLen int32) asm.Instructions {
	const (
		stateAt, packetAt        = 0, 8 // in struct bpf_nf_ctx
		packet, link, value, aim = asm.R6, asm.R7, asm.R2, asm.R3
		checksumPartial          = 3
		portsLen                 = 4
		dropIt, acceptIt         = 0, 1
	)
	return slices.Concat(
		asm.Instructions{
			asm.LoadMem(packet, asm.R1, packetAt, asm.DWord),
			asm.LoadMem(value, packet, at.summed.bytes(), asm.Byte), asm.RSh.Imm(value, at.summed.bits()), asm.And.Imm(value, 3),
			asm.JNE.Imm(value, checksumPartial, "accept"),
			asm.LoadMem(link, asm.R1, stateAt, asm.DWord), asm.LoadMem(link, link, at.inLink.bytes(), asm.DWord), asm.JEq.Imm(link, 0, "accept"),
			asm.LoadMem(value, link, at.linkName.bytes(), asm.Word), asm.JNE.Imm32(value, int32(binary.NativeEndian.Uint32([]byte(PodPrefix))), "accept"),
			asm.LoadMem(value, link, at.linkName.bytes()+4, asm.Byte), asm.JNE.Imm(value, int32(PodPrefix[4]), "accept"),
		},
		asm.Instructions{
			asm.LoadMem(aim, packet, at.checksumStart.bytes(), asm.Half),
			asm.LoadMem(value, packet, at.checksumOffset.bytes(), asm.Half), asm.Add.Reg(aim, value), asm.Sub.Imm(aim, portsLen),
			asm.LoadMem(value, packet, at.transportHeader.bytes(), asm.Half), asm.JSLT.Reg(aim, value, "drop"),
			// Reassembly may have moved that mark.
			asm.LoadMem(value, packet, at.networkHeader.bytes(), asm.Half), asm.Add.Imm(value, headerLen), asm.JSLT.Reg(aim, value, "drop"),
			asm.Mov.Imm(asm.R0, acceptIt).WithSymbol("accept"), asm.Return(),
		},
		asm.Instructions{
			asm.LoadMapValue(asm.R1, g.dropped.FD(), 0).WithSymbol("drop"), asm.Mov.Imm(value, 1), asm.StoreXAdd(asm.R1, value, asm.DWord),
			asm.Mov.Imm(asm.R0, dropIt), asm.Return(),
		},
	)
}

// Dropped counts the packets that the guard has stopped.
func (g *ChecksumGuard) Dropped() (count uint64) {
	_ = g.dropped.Lookup(uint32(0), &count) // an array has all its keys
	return count
}

// Close lifts the guard.
func (g *ChecksumGuard) Close() error { return g.teardown.Unwind() }
