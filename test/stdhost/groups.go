package stdhost

import (
	"encoding/json"
	"errors"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// memberships are the groups that the host receives.
type memberships map[ib.GID]ib.LID

// keepGroups looks at the kernel's list of groups whenever the kernel reports a change.
func (h *Host) keepGroups(joined memberships) error {
	for {
		select {
		case <-h.ctx.Done():
			return nil
		case <-h.groupsChanged:
			if err := h.followGroups(joined); err != nil {
				return err
			}
		}
	}
}

func (h *Host) followGroups(joined memberships) error {
	wanted, err := h.wantedGroups()
	if err != nil {
		return err
	}
	for mgid, mlid := range joined {
		if !wanted[mgid] {
			delete(joined, mgid)
			if err := errors.Join(h.card.receiver.Detach(mgid, mlid), h.admin.leave(mgid)); err != nil {
				return err
			}
		}
	}
	for mgid := range wanted {
		if _, isMember := joined[mgid]; isMember {
			continue
		}
		group, err := h.admin.join(h.broadcast, mgid, ib.JoinFull)
		if err == nil {
			err = h.card.receiver.Attach(mgid, group.MLID)
		}
		if err != nil {
			return err
		}
		joined[mgid] = group.MLID
	}
	return nil
}

func (h *Host) wantedGroups() (map[ib.GID]bool, error) {
	text, err := h.Run("ip", "-json", "maddress", "show", "dev", Interface)
	if err != nil {
		return nil, err
	}
	var links []struct {
		Maddr []struct{ Address netip.Addr }
	}
	if err := json.Unmarshal([]byte(text), &links); err != nil {
		return nil, err
	}
	wanted := map[ib.GID]bool{h.broadcast.MGID: true}
	for _, link := range links {
		for _, group := range link.Maddr {
			wanted[MGID(h.config.PKey, group.Address)] = true
		}
	}
	// The kernel joins no solicited-node group on a link without neighbour discovery.
	for _, own := range h.config.Addresses {
		if own.Addr().Is6() {
			wanted[MGID(h.config.PKey, solicitedNodeGroup(own.Addr()))] = true
		}
	}
	return wanted, nil
}

func (h *Host) detachAll(joined memberships) (err error) {
	for mgid, mlid := range joined {
		err = errors.Join(err, h.card.receiver.Detach(mgid, mlid))
	}
	return err
}
