package hermon

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

type attachment struct {
	mgid ib.GID
	mlid ib.LID
}

// Attach has the card hand a group's packets to the queue pair. It is local to
// the card: joining the group at the subnet administrator is a separate step.
// Attaching twice is the same as attaching once.
func (qp *QP) Attach(mgid ib.GID, mlid ib.LID) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	group := attachment{mgid, mlid}
	if qp.granted.Type != UD || !mgid.IsMulticast() || !mlid.IsMulticast() && !qp.port.Info().RoCE {
		return fmt.Errorf("%w: cannot attach a %s queue pair to GID %s, LID %#x", ErrInvalid, qp.granted.Type, mgid, mlid)
	}
	if _, attached := qp.groups[group]; attached {
		return nil
	}
	if err := qp.hold(); err != nil {
		return err
	}
	if err := qp.driver.Attach(mgid, mlid); err != nil {
		qp.release()
		if errors.Is(err, unix.ENOMEM) {
			err = fmt.Errorf("%w of %d multicast groups: use fewer groups or IPv6 addresses on this node", ErrLimit, qp.device.info.MaxGroups)
		}
		return fmt.Errorf("attach to group %s: %w", mgid, err)
	}
	if qp.groups == nil {
		qp.groups = make(map[attachment]struct{})
	}
	qp.groups[group] = struct{}{}
	return nil
}

// Detach undoes Attach. Even if the card fails, the queue pair may then be closed.
func (qp *QP) Detach(mgid ib.GID, mlid ib.LID) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	group := attachment{mgid, mlid}
	if _, attached := qp.groups[group]; !attached {
		return fmt.Errorf("%w: not attached to group %s at LID %#x", ErrInvalid, mgid, mlid)
	}
	delete(qp.groups, group)
	defer qp.release()
	if err := qp.driver.Detach(mgid, mlid); err != nil {
		return fmt.Errorf("detach from group %s: %w", mgid, err)
	}
	return nil
}
