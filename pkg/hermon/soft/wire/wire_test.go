package wire

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func TestLayout(t *testing.T) {
	var link Link
	if size := unsafe.Sizeof(Entry{}); size != 64 || unsafe.Offsetof(link.entries)%64 != 0 {
		t.Errorf("an entry of %d bytes is not one cache line", size)
	}
	if size := unsafe.Sizeof(Header{}); size > 4096 || unsafe.Sizeof(Inbox{})%line != 0 {
		t.Errorf("a header of %d bytes is not one page of whole lines", size)
	}
}

func TestInboxIsASet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var inbox Inbox
		model := map[Slot]bool{}
		slots := rapid.Custom(func(t *rapid.T) Slot { return Slot(rapid.IntRange(0, MaxStations).Draw(t, "slot")) })
		t.Repeat(map[string]func(*rapid.T){
			"mark": func(t *rapid.T) {
				slot := slots.Draw(t, "marked") % MaxStations
				inbox.Mark(slot)
				model[slot] = true
			},
			"take": func(t *rapid.T) {
				from, until := slots.Draw(t, "from"), slots.Draw(t, "until")
				want := slices.DeleteFunc(slices.Sorted(maps.Keys(model)), func(s Slot) bool { return s < from || s >= until })
				got, ok := inbox.Take(from, until)
				if ok != (len(want) > 0) || ok && got != want[0] {
					t.Fatalf("took %d, %t of %v", got, ok, want)
				}
				if ok {
					delete(model, got)
				}
			},
			"": func(t *rapid.T) {
				if inbox.HasNews() != (len(model) > 0) {
					t.Fatalf("HasNews is %t with %d marked", inbox.HasNews(), len(model))
				}
			},
		})
	})
}

func TestMapRefusesWhatCouldFault(t *testing.T) {
	unsealed, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	if err := unix.Ftruncate(unsealed, int64(unsafe.Sizeof(Link{}))); err != nil {
		t.Fatal(err)
	}
	short, err := createFile[Header]()
	if err != nil {
		t.Fatal(err)
	}
	files := []FD{FD(unsealed), short}
	defer CloseAll(files)
	for _, fd := range files {
		if _, err := Map[Link](fd, ReadWrite); err == nil {
			t.Errorf("file %d was mapped", fd)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{
		`{"Kind":"hello","Hello":{"Version":1,"GUID":"0x100001","PKeys":["0xffff"]}}`, `{"Kind":"hello"}`, `{"Kind":"link","Station":7}`,
		`{"Kind":"mad","Datagram":{"DLID":1,"Payload":"AQMC"}}`, `{"Kind":"port","Port":{"GID":"fe80::1"}}`, `{"Kind":"command","Body":{}}`, `[`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		m, err := decode(text, nil)
		if err != nil {
			return
		}
		if text, err = json.Marshal(m); err == nil {
			_, err = decode(text, nil)
		}
		if err != nil {
			t.Errorf("%+v cannot be passed on: %v", m, err)
		}
	})
}
