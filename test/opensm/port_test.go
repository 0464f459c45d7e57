//go:build opensm

package opensm

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
)

var (
	// The tools of infiniband-diags print "Name:.......value".
	fieldPattern = regexp.MustCompile(`(?m)^\s*(\w+):?\.{2,}(.*)$`)
	pkeyPattern  = regexp.MustCompile(`0x[0-9a-f]{4}\b`)
)

func number(text string) uint64 {
	value, _ := strconv.ParseUint(text, 0, 64)
	return value
}

// portInfo asks the simulated card, since the preload's sysfs is a snapshot.
func (s *simulation) portInfo(of host) (hermon.PortInfo, error) {
	port, portErr := lab.Output(s.command(of, "smpquery", "--Direct", "portinfo", "0"))
	table, tableErr := lab.Output(s.command(of, "smpquery", "--Direct", "pkeys", "0"))
	// Every link of ibsim is 4X SDR.
	info := hermon.PortInfo{State: hermon.PortInit, GID: of.gid(), MTU: ib.MTU2048, Mbps: ib.Rate10Gbps.Mbps()}
	for _, field := range fieldPattern.FindAllStringSubmatch(port, -1) {
		switch name, value := field[1], field[2]; {
		case name == "Lid":
			info.LID = ib.LID(number(value))
		case name == "SMLid":
			info.SMLID = ib.LID(number(value))
		case name == "SMSL":
			info.SMSL = ib.SL(number(value))
		case name == "LinkState" && value == "Active":
			info.State = hermon.PortActive
		}
	}
	for _, pkey := range pkeyPattern.FindAllString(table, -1) {
		info.PKeys = append(info.PKeys, ib.PKey(number(pkey)))
	}
	return info, errors.Join(portErr, tableErr)
}

// joinState asks OpenSM, with its SM_Key and through saquery, for a host's roles.
func (s *simulation) joinState(of host, mgid ib.GID) (ib.JoinState, error) {
	const defaultSMKey = "1"
	records, err := lab.Output(s.command(peer, "saquery", "--smkey", defaultSMKey, "--timeout", "500",
		"MCMemberRecord", "--mgid", mgid.String(), "--gid", of.gid().String()))
	for _, field := range fieldPattern.FindAllStringSubmatch(records, -1) {
		if field[1] == "JoinState" {
			return ib.JoinState(number(field[2])), err
		}
	}
	return 0, err
}

func (s *simulation) awaitJoinState(mgid ib.GID, want ib.JoinState) {
	s.t.Helper()
	s.eventually(func() error {
		state, err := s.joinState(self, mgid)
		if err == nil && state != want {
			err = fmt.Errorf("OpenSM has the port in group %s as %s, want %s", mgid, state, want)
		}
		return err
	})
}

// A simulatedPort is host self's, with the production code for its MADs. Like a
// ConnectX, it raises no event for another manager.
type simulatedPort struct {
	simulation *simulation
	info       atomic.Pointer[hermon.PortInfo]
}

func (s *simulation) port() *simulatedPort {
	s.t.Helper()
	p := &simulatedPort{simulation: s}
	_, err := p.Refresh()
	check(s.t, err)
	return p
}

// claimReports must come before bringUp. ibsim passes a MAD that answers nothing
// only to the process that poses as its host's manager. OpenSM must not probe that
// one, as the preload crashes on a MAD of a class for which there is no agent.
func (s *simulation) claimReports() {
	s.t.Setenv("SIM_SET_ISSM", "1")
	s.managerFlags = []string{"-d0"} // ignore other managers
}

func (p *simulatedPort) String() string        { return "ibsim0:1" }
func (p *simulatedPort) Info() hermon.PortInfo { return *p.info.Load() }

func (p *simulatedPort) Refresh() (hermon.PortInfo, error) {
	info, err := p.simulation.portInfo(self)
	if err == nil {
		p.info.Store(&info)
	}
	return info, err
}

func (p *simulatedPort) OpenSA() (hermon.SAChannel, error) { return rdmacore.OpenSA("ibsim0", 1) }

func (p *simulatedPort) OpenKernelGroups() (hermon.KernelGroups, error) { return bareHost{}, nil }

// bareHost has no IPoIB interface, so nothing joins through it.
type bareHost struct{ hermon.KernelGroups }

func (bareHost) Interfaces() ([]hermon.KernelInterface, error) { return nil, nil }
func (bareHost) Close() error                                  { return nil }
