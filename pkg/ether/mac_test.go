package ether

import "testing"

func TestPrefixes(t *testing.T) {
	guest := MAC{0x52, 0x54, 0, 1, 2, 3}
	for text, want := range map[string]bool{
		"52:54:00:01:02:03": true, "52:54:00:01:02:02": false, "52:54:00:01:02:02/47": true,
		"52:54:00:00:00:00/24": true, "52:54:01:00:00:00/24": false, "00:00:00:00:00:00/0": true,
	} {
		var p Prefix
		if err := p.UnmarshalText([]byte(text)); err != nil || p.Contains(guest) != want {
			t.Errorf("%s contains %s: %v, %v", text, guest, p.Contains(guest), err)
		}
	}
	for _, text := range []string{"", "52:54:00", "52:54:00:00:00:00/49", "52:54:00:00:00:00/-1", "52:54:00:00:00:00/", "01:00:5e:00:00:01"} {
		if new(Prefix).UnmarshalText([]byte(text)) == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func FuzzPrefix(f *testing.F) {
	f.Add("52:54:00:00:00:00/24")
	f.Fuzz(func(t *testing.T, text string) {
		var p, again Prefix
		if p.UnmarshalText([]byte(text)) == nil && (again.UnmarshalText([]byte(p.String())) != nil || again != p || !p.Contains(p.MAC)) {
			t.Errorf("%q gave %v, and then %v", text, p, again)
		}
	})
}
