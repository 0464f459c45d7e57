// Package partition is the kernel's side of one port and P_Key: a pinned network
// namespace with a bridge, the uplink that an IPoIB or EoIB instance reads, the pods'
// ports and their source filters.
//
// What is in the kernel outlives both the instance and the process, so pods on one
// node keep talking while the card or the agent is away.
//
// Every method may be called from any goroutine. The caller orders the calls that
// concern one attachment, and makes none on a Partition that it is closing.
package partition

import (
	"errors"
	"fmt"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The refusals that callers may act on, beside hermon's and [ipoib.ConflictError].
var (
	// ErrTryLater marks a state that should pass, such as a port that is down.
	ErrTryLater = errors.New("not ready")
	// ErrInvalid marks a request that cannot succeed as written.
	ErrInvalid = errors.New("invalid network config")
	// ErrInUse marks an interface name, MAC or address that is taken on this node.
	ErrInUse = errors.New("already in use")
	// ErrNoNamespace marks a descriptor that is not a pod's network namespace.
	ErrNoNamespace = errors.New("not a pod's network namespace")
)

// A Key names a partition on a port. It survives the renaming of cards.
type Key struct {
	GUID ib.GUID `json:"guid"`
	PKey ib.PKey `json:"pkey"` // with the top bit set
}

// String is safe as a file name.
func (k Key) String() string { return k.GUID.String() + "-" + k.PKey.String() }

func parseKey(text string) (key Key, err error) {
	guid, pkey, _ := strings.Cut(text, "-")
	if key.GUID, err = ib.ParseGUID(guid); err == nil {
		key.PKey, err = ib.ParsePKey(pkey)
	}
	if err != nil {
		return Key{}, fmt.Errorf("%q names no partition: %w", text, err)
	}
	return key, nil
}

func tryLater(err error) error {
	if errors.Is(err, ErrTryLater) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrTryLater, err)
}
