// Package rdmacore drives real cards through libibverbs, libibumad and librdmacm.
// It is the project's only cgo.
package rdmacore

/*
#cgo LDFLAGS: -libverbs -libumad -lrdmacm
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

type provider struct{}

// New returns the provider of the machine's InfiniBand and RoCE cards.
func New() hermon.Provider {
	// Without this, libibverbs refuses to free the objects of a card that was
	// removed. It reads the variable when it first lists the cards.
	_ = os.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1") // fails only for a malformed name
	return provider{}
}

func (provider) Devices() (names []hermon.DeviceName, err error) {
	err = visitCards(func(name hermon.DeviceName, _ *C.struct_ibv_device) { names = append(names, name) })
	return names, err
}

func (provider) Open(wanted hermon.DeviceName) (hermon.DeviceDriver, error) {
	var context *C.struct_ibv_context
	var errno error = unix.ENODEV
	err := visitCards(func(name hermon.DeviceName, card *C.struct_ibv_device) {
		if name == wanted {
			context, errno = C.ibv_open_device(card)
		}
	})
	if err != nil {
		return nil, err
	}
	if context == nil {
		return nil, failure("ibv_open_device", errno)
	}
	return newDevice(wanted, context)
}

// visitCards leaves out iWARP, which has no datagrams, and EFA and usNIC, which
// have no multicast and no reliable connections.
func visitCards(visit func(hermon.DeviceName, *C.struct_ibv_device)) error {
	var count C.int
	list, errno := C.ibv_get_device_list(&count)
	if list == nil {
		if errors.Is(errno, unix.ENOSYS) { // a kernel without RDMA
			return nil
		}
		return failure("ibv_get_device_list", errno)
	}
	defer C.ibv_free_device_list(list)
	for _, card := range unsafe.Slice(list, count) {
		if card.node_type == C.IBV_NODE_CA && card.transport_type == C.IBV_TRANSPORT_IB {
			visit(hermon.DeviceName(C.GoString(C.ibv_get_device_name(card))), card)
		}
	}
	return nil
}

// failure describes a call that answered NULL or -1. Some of the providers' own
// refusals set no errno.
func failure(call string, errno error) error {
	if errno == nil {
		errno = unix.EINVAL
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// result describes the outcome of a call that returns its errno.
func result(call string, errno C.int) error {
	if errno == 0 {
		return nil
	}
	return failure(call, unix.Errno(errno))
}
