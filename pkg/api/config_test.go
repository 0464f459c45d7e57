package api

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
)

// configWith returns a good config in which later keys replace earlier ones.
func configWith(keys string) []byte {
	return []byte(`{"cniVersion":"1.0.0","name":"net","type":"ib-cni","pkey":"0x8010","ranges":["10.60.1.0/24"],` + keys + `}`)
}

func mustParse(t *testing.T, text []byte) *Config {
	t.Helper()
	config, err := ParseConfig(text)
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return config
}

func wantError(t *testing.T, err error, code uint, words string) {
	t.Helper()
	if err == nil || Typed(err, 0).Code != code || !strings.Contains(err.Error(), words) {
		t.Errorf("got %#v, want code %d with %q", err, code, words)
	}
}

func TestSpellingsOfOneValue(t *testing.T) {
	want := mustParse(t, configWith(`"mtu":2044`)).Network
	for _, keys := range []string{
		`"mtu":"2044"`, `"mtu":2044,"pkey":"0X8010"`, `"mtu":2044,"pkey":"0x10"`, `"mtu":2044,"pkey":"0x0010"`,
		`"mtu":2044,"link":"ipoib","mode":"auto","attach":"bridged","probeWindow":"100ms","device":"","ipam":null`,
		`"mtu":2044,"deviceID":"0000:03:00.0","pciBusID":"x","capabilities":{},"args":{},"logLevel":"debug","kubeconfig":"k"`,
	} {
		if got := mustParse(t, configWith(keys)).Network; !reflect.DeepEqual(got, want) {
			t.Errorf("%s gave %+v, want %+v", keys, got, want)
		}
	}
}

var refusals = map[string]string{
	`"pkey":"8010"`:                                     `"0x8010" if it is hex, or "0x1f4a"`,
	`"pkey":10`:                                         `"0x10" if it is hex, or "0xa"`,
	`"pkey":"0x0"`:                                      "names no partition",
	`"pkey":"0x8000"`:                                   "names no partition",
	`"pkey":null`:                                       `"pkey" is missing`,
	`"mtu":65521`:                                       `invalid "mtu": 65521: write a whole number from 68 to 65520`,
	`"mtu":"big"`:                                       `invalid "mtu": "big"`,
	`"mtu":-1`:                                          `invalid "mtu"`,
	`"mtu":1000,"ranges":["fd00::/64"]`:                 "at least 1280",
	`"mode":"connected"`:                                `write "auto" or "datagram"`,
	`"link":"eoib","attach":"routed"`:                   "one Ethernet",
	`"link":"eoib","allowedMACs":["ff"]`:                "unicast MACs",
	`"allowedMACs":["02:00:00:00:00:01"]`:               "carries Ethernet",
	`"allowDHCPServer":true`:                            "carries Ethernet",
	`"device":"mlx5_0:0"`:                               "a port from 1",
	`"master":"../x"`:                                   "kernel IPoIB interface",
	`"master":"ib0","device":"mlx5_0"`:                  "keep one",
	`"socket":"agent.sock"`:                             "absolute path",
	`"probeWindow":100`:                                 "with its unit",
	`"ipMasq":true`:                                     "routed",
	`"ranges":"10.0.0.0/8"`:                             "write a list",
	`"ranges":["10.0.0.1/8"]`:                           "write 10.0.0.0/8",
	`"ranges":["224.0.0.0/24"]`:                         "not for hosts",
	`"ranges":["10.0.0.0/8","10.1.0.0/16"]`:             "overlaps 10.0.0.0/8",
	`"ranges":[]`:                                       "no addresses",
	`"subnets":["10.61.0.0/16"]`:                        "must lie within",
	`"subnets":["10.60.0.0/16","fd60::/64"]`:            "IP family",
	`"routes":[{"dst":"10.0.0.0/8","via":"10.60.0.1"}]`: `unknown field "via"`,
	`"routes":[{"dst":"10.0.0.0/8","gw":"fd00::1"}]`:    "IP family",
	`"ipam":{"type":"host-local"}`:                      "one or the other",
	`"ranges":[],"ipam":{"type":"dhcp"}`:                "RFC 4390",
	`"ranges":[],"ipam":{"subnet":"10.0.0.0/8"}`:        `"type" is missing`,
	`"ranges":[],"ipam":{"type":"../sh"}`:               "CNI_PATH",
	`"ranges":[],"ipam":{},"attach":"routed"`:           "pod range",
	`"ranges":[],"ipam":{"type":"ib-cni"}`:              "no IPAM plugin",
	`"subnet":"10.60.0.0/16"`:                           `did you mean "subnets"`,
	`"P_Key":"0x1"`:                                     `did you mean "pkey"`,
	`"mut":1500`:                                        `did you mean "mtu"`,
	`"allowedAddress":[]`:                               `did you mean "allowedAddresses"`,
}

func TestRefusals(t *testing.T) {
	for keys, words := range refusals {
		_, err := ParseConfig(configWith(keys))
		wantError(t, err, types.ErrInvalidNetworkConfig, words)
		if config, err := ParseForRemoval(configWith(keys)); err != nil || config.Network.Name != "net" || config.Socket != DefaultSocket {
			t.Errorf("DEL with %s: %+v, %v", keys, config, err)
		}
	}
}

func TestIPoIBCNIConfigs(t *testing.T) {
	for keys, want := range map[string]Addressing{`,"ipam":{"type":"whereabouts"}`: Delegated, `,"ipam":{}`: ByPod, ``: ByPod} {
		network := mustParse(t, []byte(`{"cniVersion":"0.3.1","name":"a","type":"ib-cni","master":"ib0"`+keys+`}`)).Network
		if network.Addressing != want || network.Master != "ib0" {
			t.Errorf("%q gave %+v", keys, network)
		}
	}
}

func TestWishes(t *testing.T) {
	const cniArgs = "IgnoreUnknown=1;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=a=b;K8S_POD_UID=u;IP=10.60.1.1;MAC=02:00:00:00:00:01"
	for keys, want := range map[string]string{
		`"args":{}`: "{ns a=b u} 02:00:00:00:00:01 [10.60.1.1]",
		`"args":{"cni":{"ips":["10.60.1.2/24","fd00::2"]}}`:                                                    "{ns a=b u} 02:00:00:00:00:01 [10.60.1.2 fd00::2]",
		`"args":{"cni":{"ips":["10.60.1.2"]}},"runtimeConfig":{"ips":["10.60.1.3"],"mac":"02-00-00-00-00-0A"}`: "{ns a=b u} 02:00:00:00:00:0a [10.60.1.3]",
	} {
		wishes, err := mustParse(t, configWith(keys)).Wishes(cniArgs)
		if got := fmt.Sprintf("%v %s %v", wishes.Pod, wishes.MAC, IPs(wishes.Addresses)); err != nil || got != want {
			t.Errorf("%s gave %s, %v; want %s", keys, got, err, want)
		}
	}
	for wish, code := range map[string]uint{
		`"infinibandGUID":"02:00:00:00:00:00:00:01"`: types.ErrUnsupportedField,
		`"mac":"01:00:5e:00:00:01"`:                  types.ErrInvalidNetworkConfig,
		`"ips":["224.0.0.1"]`:                        types.ErrInvalidNetworkConfig,
		`"ips":["10.0.0.1","10.0.0.1/8"]`:            types.ErrInvalidNetworkConfig,
	} {
		_, err := mustParse(t, configWith(`"runtimeConfig":{`+wish+`}`)).Wishes("")
		wantError(t, err, code, strings.Split(wish, ":")[0])
	}
}

func TestValidAttachmentsUnderEitherKey(t *testing.T) {
	for _, key := range []string{"cni.dev/valid-attachments", "cni.dev/attachments"} {
		keep, err := mustParse(t, configWith(`"`+key+`":[{"containerID":"c","ifname":"net1"}]`)).ValidAttachments()
		if err != nil || !slices.Equal(keep, []ID{Key{"net", "c", "net1"}.ID()}) {
			t.Errorf("%s gave %v, %v", key, keep, err)
		}
	}
}

func FuzzConfig(f *testing.F) {
	for keys := range refusals {
		f.Add(configWith(keys), "")
	}
	f.Add(configWith(`"routes":[{"dst":"0.0.0.0/0","gw":"10.60.0.1","table":5}],"device":"mlx5_0:1"`), "IP=10.60.1.1;MAC=x")
	f.Fuzz(func(t *testing.T, text []byte, cniArgs string) {
		config, err := ParseConfig(text)
		if err == nil {
			_, err = config.Wishes(cniArgs)
		}
		if err != nil {
			if Typed(err, 0).Code == 0 {
				t.Fatalf("untyped error %v", err)
			}
			return
		}
		var received Network
		sent, err := json.Marshal(config.Network)
		if err != nil || json.Unmarshal(sent, &received) != nil || received.check() != nil {
			t.Fatalf("the agent would not get %s as a good network: %v", sent, err)
		}
	})
}
