package ipam

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func prefixes(texts ...string) (parsed []netip.Prefix) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParsePrefix(text))
	}
	return parsed
}

func newPool(space *Space, addresses string, subnets, exclude []netip.Prefix) *Pool {
	pool := space.NewPool(exclude)
	pool.Add(NewBlock(netip.MustParsePrefix(addresses), subnets))
	return pool
}

func drain(pool *Pool) (texts []string) {
	for addr, err := pool.Allocate(); err == nil; addr, err = pool.Allocate() {
		texts = append(texts, addr.String())
	}
	return texts
}

func TestWhatAPoolGivesOut(t *testing.T) {
	for _, c := range []struct {
		addresses        string
		subnets, exclude []netip.Prefix
		want             []string
	}{
		{"10.0.0.0/30", nil, nil, []string{"10.0.0.1", "10.0.0.2"}},
		{"10.0.1.0/30", prefixes("10.0.0.0/16"), nil, []string{"10.0.1.1", "10.0.1.2", "10.0.1.3", "10.0.1.0"}},
		{"10.0.255.254/31", prefixes("10.0.0.0/16"), nil, []string{"10.0.255.254"}},
		{"10.0.0.8/31", nil, nil, []string{"10.0.0.9", "10.0.0.8"}},
		{"10.0.0.8/32", nil, nil, []string{"10.0.0.8"}},
		{"fd00::/126", nil, nil, []string{"fd00::1", "fd00::2", "fd00::3"}},
		{"10.0.0.0/29", nil, prefixes("10.0.0.0/30", "10.0.0.5/32"), []string{"10.0.0.4", "10.0.0.6"}},
		{"fd00::/64", nil, prefixes("fd00::/48"), nil},
	} {
		if got := drain(newPool(new(Space), c.addresses, c.subnets, c.exclude)); !slices.Equal(got, c.want) {
			t.Errorf("%s in %v without %v gave %v, want %v", c.addresses, c.subnets, c.exclude, got, c.want)
		}
	}
}

func TestHugeExclusionIsOneStep(t *testing.T) {
	addr, err := newPool(new(Space), "fd00::/64", nil, prefixes("fd00::/65")).Allocate()
	if err != nil || addr.String() != "fd00::8000:0:0:0" {
		t.Fatalf("got %v, %v", addr, err)
	}
}

func TestANewPoolStartsAfterAdoptedAddresses(t *testing.T) {
	space := new(Space)
	if err := space.Reserve(netip.MustParseAddr("10.0.0.4")); err != nil {
		t.Fatal(err)
	}
	want := []string{"10.0.0.5", "10.0.0.6", "10.0.0.1", "10.0.0.2", "10.0.0.3"}
	if got := drain(newPool(space, "10.0.0.0/29", nil, nil)); !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestUnusedAddressesGoBeforeReleasedOnes(t *testing.T) {
	space := new(Space)
	pool := newPool(space, "10.0.0.0/30", nil, nil)
	drain(pool)
	space.Release(netip.MustParseAddr("10.0.0.1"))
	space.Return(netip.MustParseAddr("10.0.0.2"))
	if got := drain(pool); !slices.Equal(got, []string{"10.0.0.2", "10.0.0.1"}) {
		t.Fatalf("got %v", got)
	}
}

func TestMemoryIsBoundedAndNoAddressIsLost(t *testing.T) {
	space := new(Space)
	pool := newPool(space, "10.0.0.0/20", nil, nil)
	for range 3 {
		all := drain(pool)
		if len(all) != 4094 {
			t.Fatalf("got %d addresses", len(all))
		}
		for _, text := range all {
			space.Release(netip.MustParseAddr(text))
		}
		if len(pool.resting.places) > maxResting {
			t.Fatalf("%d addresses are remembered", len(pool.resting.places))
		}
	}
}

// Two overlapping pools, against a model that lists every address.
func TestPoolsAgreeWithTheModel(t *testing.T) {
	subnets, exclude := prefixes("10.0.0.0/27"), prefixes("10.0.0.12/30")
	anyAddr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{10, 0, 0, rapid.ByteMax(31).Draw(t, "host")})
	})
	rapid.Check(t, func(t *rapid.T) {
		space := new(Space)
		pools := []*Pool{newPool(space, "10.0.0.0/28", subnets, exclude), newPool(space, "10.0.0.8/29", subnets, nil)}
		members := [][]byte{{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, {8, 9, 10, 11, 12, 13, 14, 15}}
		taken, freedAt, clock := map[byte]bool{}, map[byte]int{}, 0
		t.Repeat(map[string]func(*rapid.T){
			"allocate": func(t *rapid.T) {
				i := rapid.IntRange(0, 1).Draw(t, "pool")
				free := slices.DeleteFunc(slices.Clone(members[i]), func(host byte) bool { return taken[host] })
				addr, err := pools[i].Allocate()
				if len(free) == 0 && errors.Is(err, ErrExhausted) {
					return
				}
				if err != nil || !slices.Contains(free, addr.As4()[3]) {
					t.Fatalf("got %v, %v with %v free", addr, err, free)
				}
				host := addr.As4()[3]
				if slices.ContainsFunc(free, func(other byte) bool { return freedAt[other] < freedAt[host] }) {
					t.Fatalf("%v was reused while one of %v had been free for longer", addr, free)
				}
				taken[host] = true
			},
			"reserve": func(t *rapid.T) {
				addr := anyAddr.Draw(t, "address")
				if err := space.Reserve(addr); errors.Is(err, ErrTaken) != taken[addr.As4()[3]] {
					t.Fatalf("reserving %v gave %v", addr, err)
				}
				taken[addr.As4()[3]] = true
			},
			"release": func(t *rapid.T) {
				addr := anyAddr.Draw(t, "address")
				space.Release(addr)
				if host := addr.As4()[3]; taken[host] {
					clock++
					taken[host], freedAt[host] = false, clock
				}
			},
		})
	})
}
