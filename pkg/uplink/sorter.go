package uplink

import (
	"fmt"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// The sorter is the program of the sockets' fanout group. It sees each frame from
// the IP header on, and returns the number of a socket: a worker's queue's, or the
// sink's for a frame that it has counted as dropped.
const sinkSocket, firstQueueSocket = 0, 1

// Offsets in struct __sk_buff.
const skbLen, skbProtocol, skbVLANPresent = 0, 16, 20

// Packet loads need the context in R6, and overwrite R0 to R5.
const (
	regContext = asm.R6
	regWorker  = asm.R7
	regSender  = asm.R8
	regBacklog = asm.R9
)

func loadSorter(backlogs *ebpf.Map) (*ebpf.Program, error) {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "ib_cni_sorter", Type: ebpf.SocketFilter, License: "Apache-2.0",
		Instructions: slices.Concat(
			asm.Instructions{asm.Mov.Reg(regContext, asm.R1)},
			chooseWorker(int32(backlogs.MaxEntries())),
			findSender(),
			findBacklog(backlogs),
			// The kernel has taken the tag off another VLAN's frame, which would pass for ours.
			asm.Instructions{asm.LoadMem(asm.R0, regContext, skbVLANPresent, asm.Word), asm.JNE.Imm(asm.R0, 0, "tagged")},
			chooseQueue(layoutFor(int(backlogs.MaxEntries()))),
		),
	})
	if err != nil {
		return nil, fmt.Errorf("load the uplink's BPF program: %w", err)
	}
	return program, nil
}

func unlessEtherType(etherType uint16, label string) asm.Instructions {
	return asm.Instructions{
		asm.LoadMem(asm.R0, regContext, skbProtocol, asm.Word),
		asm.JNE.Imm(asm.R0, int32(bits.ReverseBytes16(etherType)), label),
	}
}

// unlessAsLong must precede packet loads: one past the end would sink the frame uncounted.
func unlessAsLong(length int32, label string) asm.Instructions {
	return asm.Instructions{asm.LoadMem(asm.R0, regContext, skbLen, asm.Word), asm.JLT.Imm(asm.R0, length, label)}
}

func label(name string) asm.Instructions {
	return asm.Instructions{asm.Mov.Imm(asm.R0, 0).WithSymbol(name)}
}

// chooseWorker hashes addresses and, where each packet of the flow has them, ports.
func chooseWorker(workers int32) asm.Instructions {
	start := asm.Instructions{asm.Mov.Imm(regWorker, 0)}
	if workers == 1 {
		return start
	}
	const regPortsAt = regSender
	mix := func(load asm.Instruction) asm.Instructions {
		return asm.Instructions{load, asm.Xor.Reg32(regWorker, asm.R0), asm.Mul.Imm32(regWorker, 0x61c88647), asm.HostTo(asm.BE, regWorker, asm.Word)}
	}
	return slices.Concat(start,
		unlessEtherType(unix.ETH_P_IP, "ipv6"), unlessAsLong(20, "hashed"),
		mix(asm.LoadAbs(12, asm.Word)), mix(asm.LoadAbs(16, asm.Word)),
		asm.Instructions{
			asm.LoadAbs(6, asm.Half), asm.JSet.Imm(asm.R0, 0x3fff, "hashed"), // a fragment
			asm.LoadAbs(0, asm.Byte), asm.And.Imm(asm.R0, 0x0f), asm.LSh.Imm(asm.R0, 2), asm.Mov.Reg(regPortsAt, asm.R0),
			asm.LoadAbs(9, asm.Byte), asm.Ja.Label("transport"),
		},
		label("ipv6"), unlessEtherType(unix.ETH_P_IPV6, "hashed"), unlessAsLong(41, "hashed"),
		mix(asm.LoadAbs(20, asm.Word)), mix(asm.LoadAbs(36, asm.Word)),
		asm.Instructions{
			asm.Mov.Imm(regPortsAt, 40), asm.LoadAbs(6, asm.Byte), asm.JNE.Imm(asm.R0, unix.IPPROTO_HOPOPTS, "transport"),
			// Some kernels put a jumbo option in a flow's large frames only.
			asm.Mov.Imm(regPortsAt, 48), asm.LoadAbs(40, asm.Byte),

			asm.JEq.Imm(asm.R0, unix.IPPROTO_TCP, "ports").WithSymbol("transport"),
			asm.JNE.Imm(asm.R0, unix.IPPROTO_UDP, "hashed"),
		},
		label("ports"),
		asm.Instructions{asm.LoadMem(asm.R0, regContext, skbLen, asm.Word), asm.Sub.Imm(asm.R0, 4), asm.JLT.Reg(asm.R0, regPortsAt, "hashed")},
		mix(asm.LoadInd(asm.R0, regPortsAt, 0, asm.Word)),
		label("hashed"),
		asm.Instructions{asm.Mul.Imm32(regWorker, 0x61c88647), asm.RSh.Imm32(regWorker, 16), asm.Mod.Imm32(regWorker, workers)},
	)
}

// findSender is senderOf.
func findSender() (program asm.Instructions) {
	program = append(program, asm.Mov.Imm(regSender, 0))
	for _, at := range senderAt {
		next := fmt.Sprintf("not %#x", at.etherType)
		program = slices.Concat(program, unlessEtherType(at.etherType, next), unlessAsLong(at.offset+2, next),
			asm.Instructions{asm.LoadAbs(at.offset, asm.Half), asm.Mov.Reg(regSender, asm.R0)}, label(next))
	}
	return append(program, asm.And.Imm(regSender, senders-1))
}

// findBacklog leaves regSender as far into the backlog as the sender's counts are
// beyond the first sender's.
func findBacklog(backlogs *ebpf.Map) asm.Instructions {
	return asm.Instructions{
		asm.StoreMem(asm.RFP, -4, regWorker, asm.Word),
		asm.LoadMapPtr(asm.R1, backlogs.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "sink"),
		asm.Mov.Reg(regBacklog, asm.R0),
		asm.Mul.Imm(regSender, int32(unsafe.Sizeof(backlog{}.sender[0]))),
		asm.Add.Reg(regSender, regBacklog),
	}
}

// chooseQueue applies the rules in backlog.go.
func chooseQueue(l layout) asm.Instructions {
	const regCost, regOwn, regTotal = asm.R1, asm.R2, asm.R3
	own := func(queue int) int16 { return int16(unsafe.Offsetof(backlog{}.sender)) + int16(4*queue) }
	total := func(queue int) int16 { return int16(unsafe.Offsetof(backlog{}.total)) + int16(4*queue) }
	add := func(base asm.Register, offset int16, size asm.Size) asm.Instruction {
		instruction := asm.StoreXAdd(base, regCost, size)
		instruction.Offset = offset
		return instruction
	}
	enqueue := func(queue int) asm.Instructions {
		return asm.Instructions{
			add(regSender, own(queue), asm.Word), add(regBacklog, total(queue), asm.Word),
			asm.Mov.Reg(asm.R0, regWorker), asm.Mul.Imm(asm.R0, queuesPerWorker), asm.Add.Imm(asm.R0, int32(firstQueueSocket+queue)),
			asm.Return(),
		}
	}
	drop := func(name string, counter uintptr) asm.Instructions {
		return asm.Instructions{asm.Mov.Imm(regCost, 1).WithSymbol(name), add(regBacklog, int16(counter), asm.DWord), asm.Ja.Label("sink")}
	}
	return slices.Concat(
		asm.Instructions{
			asm.LoadMem(regCost, regContext, skbLen, asm.Word), asm.Add.Imm(regCost, l.frameCost()),
			asm.LoadMem(regOwn, regSender, own(bulk), asm.Word), asm.JSGT.Imm32(regOwn, 0, "bulk"),
			asm.LoadMem(regTotal, regSender, own(express), asm.Word), asm.JSGT.Imm32(regTotal, l.expressShare(), "bulk"),
			asm.Add.Reg32(regTotal, regCost), asm.Mul.Imm32(regTotal, expressHeadroom),
			asm.JSLE.Imm32(regTotal, l.mostHeadroom(), "room"), asm.Mov.Imm32(regTotal, l.mostHeadroom()),
			asm.LoadMem(asm.R0, regBacklog, total(express), asm.Word).WithSymbol("room"), asm.Add.Reg32(regTotal, asm.R0),
			asm.JSGT.Imm32(regTotal, l.capacity(express), "bulk"),
		},
		enqueue(express),
		asm.Instructions{
			asm.LoadMem(regTotal, regBacklog, total(bulk), asm.Word).WithSymbol("bulk"),
			asm.Add.Reg32(regTotal, regOwn), asm.JSGT.Imm32(regTotal, l.capacity(bulk), "refuse"),
		},
		enqueue(bulk),
		drop("refuse", unsafe.Offsetof(backlog{}.refused)),
		drop("tagged", unsafe.Offsetof(backlog{}.tagged)),
		asm.Instructions{asm.Mov.Imm(asm.R0, sinkSocket).WithSymbol("sink"), asm.Return()},
	)
}
