package api

import (
	"errors"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"
)

// The error codes of our own. Those below 100 are the CNI specification's.
const (
	CodeNoPort          uint = 100 // no port fits the config
	CodeExhausted       uint = 101 // no free address
	CodeAddressInUse    uint = 102 // another pod or host has the address
	CodeInterfaceExists uint = 103 // the pod has an interface of that name
	CodeProtocol        uint = 104 // the plugin and the agent do not understand each other
	CodeBroken          uint = 105 // CHECK found a fault
	CodeDenied          uint = 106 // the caller is not root
	CodeResources       uint = 107 // the card or the locked-memory limit is too small
	CodeForbidden       uint = 108 // the pod's namespace may not use the partition
)

// Errorf returns an error with a CNI error code.
func Errorf(code uint, format string, args ...any) error {
	return types.NewError(code, fmt.Sprintf(format, args...), "")
}

// Typed gives the whole text of err the first code found in it, or else fallback.
func Typed(err error, fallback uint) *types.Error {
	if typed, found := errors.AsType[*types.Error](err); found {
		fallback = typed.Code
	}
	return types.NewError(fallback, err.Error(), "")
}

// Invalid returns the error for a key whose value is wrong.
func Invalid(key string, value any, format string, args ...any) error {
	return Errorf(types.ErrInvalidNetworkConfig, "invalid %q: %.200s: %s", key, fmt.Sprint(value), fmt.Sprintf(format, args...))
}
