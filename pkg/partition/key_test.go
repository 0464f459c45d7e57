package partition

import "testing"

func FuzzParseKey(f *testing.F) {
	f.Add(Key{GUID: 0x100001, PKey: 0x8010}.String())
	f.Add("-")
	f.Fuzz(func(t *testing.T, name string) {
		key, err := parseKey(name)
		if err != nil {
			return
		}
		if again, err := parseKey(key.String()); err != nil || again != key {
			t.Errorf("%q gave %v, and that %v: %v", name, key, again, err)
		}
	})
}
