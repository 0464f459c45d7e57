package api

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/types"
)

// Both ends ignore fields that they do not know, so adding one needs no new
// version. A request that an older agent would get wrong carries a higher version,
// and only such a request does. An agent serves the previous release's requests.
const (
	Version       = 1
	OldestVersion = 1
)

// The places where the plugin finds the agent.
const (
	DefaultRunDir = "/run/ib-cni"
	SocketName    = "agent.sock"
	DefaultSocket = DefaultRunDir + "/" + SocketName
	MaxSocketLen  = 107 // what sockaddr_un holds
)

// A Verb is what a request asks for.
type Verb string

// The verbs: CNI's, and Report for `ib-agent status`.
const (
	Add    Verb = "ADD"
	Del    Verb = "DEL"
	Check  Verb = "CHECK"
	Status Verb = "STATUS"
	GC     Verb = "GC"
	Report Verb = "REPORT"
)

// A Key names an attachment. It includes the network, so that the DEL which follows
// a refused ADD spares another network's interface of the same name.
type Key struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID,omitempty"`
	IfName      string `json:"ifname,omitempty"`
}

// An ID stands for a Key wherever users' text must not go.
type ID string

// ID returns the key's digest.
func (k Key) ID() ID {
	digest := sha256.Sum256([]byte(k.Network + "\x00" + k.ContainerID + "\x00" + k.IfName))
	return ID(hex.EncodeToString(digest[:16]))
}

// RecordDir returns the directory of the agent's records, one per attachment.
func RecordDir(runDir string) string { return filepath.Join(runDir, "attachments") }

// The endings of the files in RecordDir. A DEL that finds no agent renames the
// record to a tombstone, which the next agent acts on.
const (
	RecordSuffix    = ".json"
	TombstoneSuffix = ".deleted"
)

// File returns the path of the attachment's record or tombstone.
func (id ID) File(runDir, suffix string) string {
	return filepath.Join(RecordDir(runDir), string(id)+suffix)
}

// A Pod is the Kubernetes name of a container, where it has one.
type Pod struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
}

// A Request is the one message that a client sends. ADD and CHECK come with the
// descriptor of the pod's network namespace.
type Request struct {
	Version int      `json:"version"`
	Verb    Verb     `json:"verb"`
	Key     Key      `json:"key,omitzero"`
	Network *Network `json:"network,omitempty"` // ADD and STATUS

	Pod Pod    `json:"pod,omitzero"`
	MAC string `json:"mac,omitempty"`
	// Addresses are those that the pod asks for or a delegate chose (ADD), or those
	// that it should have (CHECK).
	Addresses []Address `json:"addresses,omitempty"`
	Routes    []Route   `json:"routes,omitempty"` // the delegate's

	Keep []ID `json:"keep,omitempty"` // GC

	Target *Target `json:"target,omitempty"` // CAPTURE and PROBE
}

// A Response is the one message that the agent sends back.
type Response struct {
	Version    int             `json:"version"`
	Error      *types.Error    `json:"error,omitempty"`
	Attachment *Attachment     `json:"attachment,omitempty"` // ADD
	Report     json.RawMessage `json:"report,omitempty"`
}

// An Attachment is what ADD made.
type Attachment struct {
	Interface Interface  `json:"interface"`
	Host      *Interface `json:"host,omitempty"` // the other end, if it is in the host's namespace
	Addresses []Address  `json:"addresses,omitempty"`
	Routes    []Route    `json:"routes,omitempty"`
}

// An Interface is one end of a veth.
type Interface struct {
	Name string `json:"name"`
	MAC  string `json:"mac"`
	MTU  int    `json:"mtu"`
}

// IPs returns the bare addresses.
func IPs(addresses []Address) []netip.Addr {
	ips := make([]netip.Addr, len(addresses))
	for i, address := range addresses {
		ips[i] = address.Prefix.Addr()
	}
	return ips
}
