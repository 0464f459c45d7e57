package rdmacore

// #include "shim.h"
import "C"

import (
	"errors"
	"io"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// wantedInline covers a TCP acknowledgement with all our headers, which then
// reaches the card with the request and not by a second DMA. With its length
// word it fills two of a ConnectX's 64-byte blocks.
const wantedInline = 124

type attachment struct {
	mgid ib.GID
	mlid ib.LID
}

// Package hermon makes one change to a queuePair at a time.
type queuePair struct {
	device    *device
	qp        *C.struct_ibv_qp
	number    ib.QPN
	maxInline C.uint32_t
	staging   []C.struct_shim_send

	port      hermon.PortNumber
	listeners map[attachment]io.Closer // on RoCE
}

func (p *protectionDomain) CreateQP(kind hermon.QPType, depths hermon.Depths, send, receive hermon.CQDriver, srq hermon.SRQDriver) (hermon.QPDriver, hermon.Depths, error) {
	wanted := C.struct_ibv_qp_init_attr{
		qp_type: C.IBV_QPT_UD,
		send_cq: send.(*completionQueue).cq,
		recv_cq: receive.(*completionQueue).cq,
		cap:     C.struct_ibv_qp_cap{max_send_wr: C.uint32_t(depths.Send), max_send_sge: 2},
	}
	if kind == hermon.RC {
		wanted.qp_type = C.IBV_QPT_RC
	}
	if srq != nil {
		wanted.srq = srq.(*sharedQueue).srq
	} else {
		wanted.cap.max_recv_wr, wanted.cap.max_recv_sge = C.uint32_t(depths.Receive), 1
	}
	// No query tells how much a card takes inline, and the room for it counts
	// against the size of the queue.
	granted := wanted
	granted.cap.max_inline_data = wantedInline
	qp, errno := C.ibv_create_qp(p.pd, &granted) //nolint:gocritic // it faults code that cgo generates
	if qp == nil {
		granted = wanted
		qp, errno = C.ibv_create_qp(p.pd, &granted) //nolint:gocritic // it faults code that cgo generates
	}
	if qp == nil {
		return nil, hermon.Depths{}, failure("ibv_create_qp", errno)
	}
	depths.Send = int(granted.cap.max_send_wr)
	if srq == nil {
		depths.Receive = int(granted.cap.max_recv_wr)
	}
	return &queuePair{
		device:    p.device,
		qp:        qp,
		number:    ib.QPN(qp.qp_num),
		maxInline: granted.cap.max_inline_data,
		staging:   make([]C.struct_shim_send, depths.Send),
		port:      1,
		listeners: make(map[attachment]io.Closer),
	}, depths, nil
}

func (q *queuePair) Number() ib.QPN { return q.number }

var attributeBits = map[hermon.QPMask]C.int{
	hermon.AttrPKeyIndex:      C.IBV_QP_PKEY_INDEX,
	hermon.AttrPort:           C.IBV_QP_PORT,
	hermon.AttrQKey:           C.IBV_QP_QKEY,
	hermon.AttrAccess:         C.IBV_QP_ACCESS_FLAGS,
	hermon.AttrRoute:          C.IBV_QP_AV,
	hermon.AttrPathMTU:        C.IBV_QP_PATH_MTU,
	hermon.AttrRemoteQPN:      C.IBV_QP_DEST_QPN,
	hermon.AttrReceivePSN:     C.IBV_QP_RQ_PSN,
	hermon.AttrResponderDepth: C.IBV_QP_MAX_DEST_RD_ATOMIC,
	hermon.AttrRNRTimer:       C.IBV_QP_MIN_RNR_TIMER,
	hermon.AttrSendPSN:        C.IBV_QP_SQ_PSN,
	hermon.AttrAckTimeout:     C.IBV_QP_TIMEOUT,
	hermon.AttrRetries:        C.IBV_QP_RETRY_CNT,
	hermon.AttrRNRRetries:     C.IBV_QP_RNR_RETRY,
	hermon.AttrInitiatorDepth: C.IBV_QP_MAX_QP_RD_ATOMIC,
}

func verbsMask(mask hermon.QPMask) C.int {
	bits := C.int(C.IBV_QP_STATE)
	for attribute, bit := range attributeBits {
		if mask&attribute != 0 {
			bits |= bit
		}
	}
	return bits
}

func (q *queuePair) Modify(attr hermon.QPAttr, mask hermon.QPMask) error {
	verbs := C.struct_ibv_qp_attr{
		qp_state:      C.enum_ibv_qp_state(attr.State),
		pkey_index:    C.uint16_t(attr.PKeyIndex),
		port_num:      C.uint8_t(attr.Port),
		qkey:          C.uint32_t(attr.QKey),
		sq_psn:        C.uint32_t(attr.SendPSN),
		ah_attr:       q.device.addressVector(attr.Route),
		path_mtu:      C.enum_ibv_mtu(attr.PathMTU),
		dest_qp_num:   C.uint32_t(attr.RemoteQPN),
		rq_psn:        C.uint32_t(attr.ReceivePSN),
		min_rnr_timer: C.uint8_t(attr.RNRTimer),
		timeout:       C.uint8_t(attr.AckTimeout),
		retry_cnt:     C.uint8_t(attr.Retries),
		rnr_retry:     C.uint8_t(attr.RNRRetries),
	}
	err := result("ibv_modify_qp", C.ibv_modify_qp(q.qp, &verbs, verbsMask(mask)))
	if err == nil && mask&hermon.AttrPort != 0 {
		q.port = attr.Port
	}
	return err
}

func (q *queuePair) Query() (hermon.QPAttr, error) {
	var verbs C.struct_ibv_qp_attr
	var init C.struct_ibv_qp_init_attr
	if err := result("ibv_query_qp", C.ibv_query_qp(q.qp, &verbs, verbsMask(^hermon.QPMask(0)), &init)); err != nil { //nolint:gocritic // it faults code that cgo generates
		return hermon.QPAttr{}, err
	}
	return hermon.QPAttr{
		State:      hermon.QPState(verbs.qp_state),
		PKeyIndex:  uint16(verbs.pkey_index),
		Port:       hermon.PortNumber(verbs.port_num),
		QKey:       ib.QKey(verbs.qkey),
		SendPSN:    ib.PSN(verbs.sq_psn) & ib.MaxPSN,
		Route:      routeOf(&verbs.ah_attr),
		PathMTU:    ib.MTU(verbs.path_mtu),
		RemoteQPN:  ib.QPN(verbs.dest_qp_num),
		ReceivePSN: ib.PSN(verbs.rq_psn) & ib.MaxPSN,
		RNRTimer:   uint8(verbs.min_rnr_timer),
		AckTimeout: uint8(verbs.timeout),
		Retries:    uint8(verbs.retry_cnt),
		RNRRetries: uint8(verbs.rnr_retry),
	}, nil
}

func (q *queuePair) Attach(mgid ib.GID, mlid ib.LID) error {
	gid := C.union_ibv_gid(mgid)
	if err := result("ibv_attach_mcast", C.ibv_attach_mcast(q.qp, &gid, C.uint16_t(mlid))); err != nil {
		return err
	}
	if link := q.device.link(q.port); link.roce {
		listener, err := listenOnLink(link.gid.ifindex, mgid)
		if err != nil {
			return errors.Join(err, q.Detach(mgid, mlid))
		}
		q.listeners[attachment{mgid, mlid}] = listener
	}
	return nil
}

func (q *queuePair) Detach(mgid ib.GID, mlid ib.LID) error {
	group, gid := attachment{mgid, mlid}, C.union_ibv_gid(mgid)
	err := result("ibv_detach_mcast", C.ibv_detach_mcast(q.qp, &gid, C.uint16_t(mlid)))
	if listener := q.listeners[group]; listener != nil {
		delete(q.listeners, group)
		err = errors.Join(err, listener.Close())
	}
	return err
}

func (q *queuePair) Close() error { return result("ibv_destroy_qp", C.ibv_destroy_qp(q.qp)) }
