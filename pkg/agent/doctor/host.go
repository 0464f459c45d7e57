package doctor

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// checkHost judges the agent's rights, or those that one started here would have.
func (e *examination) checkHost() {
	own := agent.OwnPrivileges()
	if e.report != nil {
		e.checkRights("the agent", e.report.Privileges)
	} else {
		e.checkRights("an agent started here", own)
	}
	if len(own.MissingCapabilities) == 0 {
		e.checkKernel(partition.Rehearse())
	} else {
		e.note(Warning, "kernel", "not tried, for want of "+strings.Join(own.MissingCapabilities, ", "), "run doctor as root")
	}
}

func (e *examination) checkRights(who string, rights agent.Privileges) {
	if missing := rights.MissingCapabilities; len(missing) > 0 {
		e.fault("rights", who+" lacks "+strings.Join(missing, ", "), "run it as root, or in a privileged container")
	} else {
		e.ok("rights", "%s has the capabilities that it needs", who)
	}
	if rights.Memlock == nil {
		e.ok("memlock", "no limit")
		return
	}
	least := uint64(datapath.DefaultSizes.Bytes())
	e.note(faultIf(*rights.Memlock < least), "memlock",
		fmt.Sprintf("%s may lock %d KiB, and each port in use takes %d KiB or more", who, *rights.Memlock>>10, least>>10),
		"give it CAP_IPC_LOCK, or lift the limit with `ulimit -l unlimited` or LimitMEMLOCK=infinity")
}

func (e *examination) checkKernel(limits ipoib.FrameLimits, err error) {
	if missing, lacks := errors.AsType[*partition.FeatureError](err); lacks {
		e.fault("kernel", missing.Error(), "use a kernel with "+missing.Options+", and no seccomp or LSM policy that forbids it")
		return
	}
	e.ok("kernel", "has veth, bridges, nftables' bridge family and mmap-able BPF maps")
	sizes := fmt.Sprintf("frames of up to %d KiB for IPv4 and %d KiB for IPv6", (limits.IPv4+1023)>>10, (limits.IPv6+1023)>>10)
	if min(limits.IPv4, limits.IPv6) <= math.MaxUint16 {
		e.note(Warning, "large GSO", sizes+", so bulk TCP takes more CPU", "use Linux 6.3 or later")
	} else {
		e.ok("large GSO", "%s", sizes)
	}
}
