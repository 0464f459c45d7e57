package rdmacore

/*
#cgo noescape shim_post_send
#cgo nocallback shim_post_send
#cgo noescape shim_post_receive
#cgo nocallback shim_post_receive
#cgo noescape shim_poll
#cgo nocallback shim_poll
#include "shim.h"
*/
import "C"

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// The shim reads receives and writes completions in the caller's own slices.
// These fail to compile if the two languages' layouts part.
var (
	_ [unsafe.Sizeof(hermon.Receive{})]byte                = [C.sizeof_struct_shim_receive]byte{}
	_ [unsafe.Offsetof(hermon.Receive{}.Buffer)]byte       = [unsafe.Offsetof(C.struct_shim_receive{}.buffer)]byte{}
	_ [unsafe.Offsetof(hermon.Span{}.Length)]byte          = [unsafe.Offsetof(C.struct_ibv_sge{}.length)]byte{}
	_ [unsafe.Offsetof(hermon.Span{}.LKey)]byte            = [unsafe.Offsetof(C.struct_ibv_sge{}.lkey)]byte{}
	_ [unsafe.Sizeof(hermon.Completion{})]byte             = [C.sizeof_struct_shim_completion]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.Status)]byte    = [unsafe.Offsetof(C.struct_shim_completion{}.status)]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.QPN)]byte       = [unsafe.Offsetof(C.struct_shim_completion{}.qpn)]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.Length)]byte    = [unsafe.Offsetof(C.struct_shim_completion{}.length)]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.SourceQPN)]byte = [unsafe.Offsetof(C.struct_shim_completion{}.source_qpn)]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.SourceLID)]byte = [unsafe.Offsetof(C.struct_shim_completion{}.source_lid)]byte{}
	_ [unsafe.Offsetof(hermon.Completion{}.HasGRH)]byte    = [unsafe.Offsetof(C.struct_shim_completion{}.has_grh)]byte{}
)

func (q *queuePair) PostSend(batch []hermon.Send) (int, error) {
	staged := q.staging[:min(len(batch), len(q.staging))]
	for i := range staged {
		send := &batch[i]
		staged[i] = C.struct_shim_send{
			id:       C.uint64_t(send.ID),
			parts:    [2]C.struct_ibv_sge{gatherEntry(send.Parts[0]), gatherEntry(send.Parts[1])},
			qpn:      C.uint32_t(send.QPN),
			qkey:     C.uint32_t(send.QKey),
			signaled: C.bool(send.Signaled),
		}
		if send.AH != nil {
			staged[i].ah = C.uintptr_t(uintptr(unsafe.Pointer(send.AH.Driver().(*addressHandle).ah)))
		}
	}
	posted, err := progress(C.shim_post_send(q.qp, q.maxInline, unsafe.SliceData(staged), C.int(len(staged))))
	if err == nil && posted < len(batch) { // more than the whole queue holds
		err = unix.ENOMEM
	}
	return posted, err
}

func gatherEntry(span hermon.Span) C.struct_ibv_sge {
	return C.struct_ibv_sge{addr: C.uint64_t(span.Addr), length: C.uint32_t(span.Length), lkey: C.uint32_t(span.LKey)}
}

func (q *queuePair) PostReceive(batch []hermon.Receive) (int, error) {
	return postReceive(q.qp, nil, batch)
}

func (q *sharedQueue) PostReceive(batch []hermon.Receive) (int, error) {
	return postReceive(nil, q.srq, batch)
}

func postReceive(qp *C.struct_ibv_qp, srq *C.struct_ibv_srq, batch []hermon.Receive) (int, error) {
	first := (*C.struct_shim_receive)(unsafe.Pointer(unsafe.SliceData(batch)))
	return progress(C.shim_post_receive(qp, srq, first, C.int(len(batch))))
}

func (q *completionQueue) Poll(batch []hermon.Completion) (int, error) {
	first := (*C.struct_shim_completion)(unsafe.Pointer(unsafe.SliceData(batch)))
	return progress(C.shim_poll(q.cq, C.bool(q.hasLIDs), first, C.int(len(batch))))
}

// progress leaves the errno bare, so that a full queue allocates nothing.
func progress(p C.struct_shim_progress) (int, error) {
	if p.error != 0 {
		return int(p.done), unix.Errno(p.error)
	}
	return int(p.done), nil
}
