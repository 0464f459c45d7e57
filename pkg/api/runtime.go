package api

import (
	"encoding/json"
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// maxWishedAddresses bounds the addresses that one pod may ask for.
const maxWishedAddresses = 16

// Wishes are what a runtime adds to a network's config for one pod.
type Wishes struct {
	Pod       Pod
	MAC       string
	Addresses []Address
}

type wishList struct {
	IPs  []string        `json:"ips"`
	MAC  string          `json:"mac"`
	GUID json.RawMessage `json:"infinibandGUID"`
}

// Wishes gathers a pod's wishes. As CNI's conventions have it, runtimeConfig goes
// before args.cni, and that before the text of CNI_ARGS.
func (c *Config) Wishes(cniArgs string) (Wishes, error) {
	var wishes Wishes
	var chosen, runtime wishList
	for pair := range strings.SplitSeq(cniArgs, ";") {
		switch key, value, _ := strings.Cut(pair, "="); key {
		case "K8S_POD_NAMESPACE":
			wishes.Pod.Namespace = value
		case "K8S_POD_NAME":
			wishes.Pod.Name = value
		case "K8S_POD_UID":
			wishes.Pod.UID = value
		case "IP":
			chosen.IPs = strings.FieldsFunc(value, func(r rune) bool { return r == ',' })
		case "MAC":
			chosen.MAC = value
		}
	}
	var args struct {
		CNI wishList `json:"cni"`
	}
	const allowed = `"ips" as a list of strings and "mac" as a string`
	err := errors.Join(c.fields.read(setting{"args", plain(&args, allowed)}), c.fields.read(setting{"runtimeConfig", plain(&runtime, allowed)}))
	if err != nil {
		return wishes, err
	}
	for _, list := range []wishList{args.CNI, runtime} {
		if guid := unquote(list.GUID); guid != "" {
			return wishes, Errorf(types.ErrUnsupportedField, `"infinibandGUID": %.60s is not supported, since pods share the port's GUID: remove it`, guid)
		}
		if len(list.IPs) > 0 {
			chosen.IPs = list.IPs
		}
		if list.MAC != "" {
			chosen.MAC = list.MAC
		}
	}
	if wishes.MAC, err = parseMAC(chosen.MAC); err != nil {
		return wishes, err
	}
	if c.Network.Addressing != Delegated { // a delegate reads the same wishes itself
		wishes.Addresses, err = parseWishedAddresses(chosen.IPs)
	}
	return wishes, err
}

func parseMAC(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	mac, err := net.ParseMAC(text)
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 || [6]byte(mac) == [6]byte{} {
		return "", Invalid("mac", text, `write a unicast Ethernet address, such as "02:00:00:00:00:01"`)
	}
	return mac.String(), nil
}

func parseWishedAddresses(texts []string) (addresses []Address, err error) {
	if len(texts) > maxWishedAddresses {
		return nil, Invalid("ips", texts, "ask for at most %d addresses", maxWishedAddresses)
	}
	for _, text := range texts {
		prefix, err := parseAddressOrCIDR(strings.TrimSpace(text))
		if err != nil || !prefix.Addr().IsGlobalUnicast() && !prefix.Addr().IsLinkLocalUnicast() {
			return nil, Invalid("ips", text, `write a unicast address, such as "10.60.0.5" or "10.60.0.5/16"`)
		}
		if slices.Contains(IPs(addresses), prefix.Addr()) {
			return nil, Invalid("ips", text, "ask for each address once")
		}
		addresses = append(addresses, Address{Prefix: prefix})
	}
	return addresses, nil
}

// PrevResult decodes the result of the chain so far, if there is one.
func (c *Config) PrevResult(into any) error {
	if !c.fields.has("prevResult") {
		return nil
	}
	if err := json.Unmarshal(c.fields["prevResult"], into); err != nil {
		return Errorf(types.ErrDecodingFailure, `read "prevResult": %v`, err)
	}
	return nil
}

// ValidAttachments returns what GC must keep. libcni sends no list when there is
// nothing to keep, and its older releases know only the second key.
func (c *Config) ValidAttachments() (keep []ID, err error) {
	for _, key := range []string{"cni.dev/valid-attachments", "cni.dev/attachments"} {
		var valid []types.GCAttachment
		if err := c.fields.read(setting{key, plain(&valid, `a list of objects with "containerID" and "ifname"`)}); err != nil {
			return nil, err
		}
		for _, attachment := range valid {
			keep = append(keep, Key{c.Network.Name, attachment.ContainerID, attachment.IfName}.ID())
		}
	}
	slices.Sort(keep)
	return slices.Compact(keep), nil
}
