package ib

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestRequestLayout(t *testing.T) {
	request := MAD{Method: MethodSet, TID: 0x0102030405060708, Attribute: AttributeMCMemberRecord, ComponentMask: 0x10083, Data: []byte{0xaa}}
	want := make([]byte, MADLen)
	copy(want, unhex(t, `01030202 0000 0000 0102030405060708 0038 0000 00000000
		00000000 00000000 00000000
		0000000000000000 0000 0000 0000000000010083 aa`))
	if got := request.Marshal(); !bytes.Equal(got, want) {
		t.Errorf("got  %x\nwant %x", got, want)
	}
}

func TestTableIsOneHeaderAndAllRecords(t *testing.T) {
	stride := RecordStride(MCMemberRecordLen)
	for _, count := range []int{0, 1, 3, 100} {
		var data []byte
		for i := range count {
			data = append(data, bytes.Repeat([]byte{byte(i)}, stride)...)
		}
		wire := MAD{Method: MethodGetTableResponse, Stride: stride, Data: data}.Marshal()
		if want := unhex(t, fmt.Sprintf("01010700 00000001 %08x 0000000000000000 0007", 20+56*count)); !bytes.Equal(wire[24:46], want) {
			t.Errorf("%d records: RMPP header and stride %x, want %x", count, wire[24:46], want)
		}
		table, err := ParseMAD(append(wire, 1, 2, 3)) // with a record that is cut short
		if records := table.Records(); err != nil || len(records) != count || !bytes.Equal(bytes.Join(records, nil), data) {
			t.Errorf("%d records came back as %d, %v", count, len(records), err)
		}
	}
	refusal := MAD{Method: MethodGetTableResponse, Status: StatusDenied, Stride: stride, Data: make([]byte, stride)}
	if len(refusal.Marshal()) != MADLen || refusal.Records() != nil {
		t.Error("a refusal passes for a table")
	}
}

func TestParseMADRefusesOthers(t *testing.T) {
	valid := MAD{Method: MethodGet}.Marshal()
	if _, err := ParseMAD(valid[:MADHeaderLen-1]); err == nil {
		t.Error("took a short header")
	}
	for at := range 3 {
		foreign := bytes.Clone(valid)
		foreign[at]++
		if _, err := ParseMAD(foreign); err == nil {
			t.Errorf("took a MAD that begins %x", foreign[:3])
		}
	}
}

func TestResponseMethods(t *testing.T) {
	for request, want := range map[Method]Method{MethodGet: 0x81, MethodSet: 0x81, MethodReport: 0x86, MethodGetTable: 0x92, MethodDelete: 0x95} {
		if got := request.Response(); got != want || !got.IsResponse() || request.IsResponse() {
			t.Errorf("%s is answered by %s, want %s", request, got, want)
		}
	}
}

func TestStatusIsAnError(t *testing.T) {
	if err := StatusOK.Err(); err != nil {
		t.Errorf("success is %v", err)
	}
	if err := fmt.Errorf("join: %w", MADStatus(0x0300).Err()); !errors.Is(err, StatusNoRecords) {
		t.Errorf("%v is not StatusNoRecords", err)
	}
}

func TestNames(t *testing.T) {
	got := fmt.Sprint(MethodGetTable, Method(0x7f), AttributePathRecord, Attribute(0x11), JoinFull|JoinSendOnlyFull, JoinState(0), StatusNoResources, MADStatus(0xff00))
	want := "GetTable method 0x7f PathRecord attribute 0x0011 full+send-only-full none no resources (SA status 0x0100) unknown refusal (SA status 0xff00)"
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func FuzzParseMAD(f *testing.F) {
	f.Add(MAD{Method: MethodGet, Attribute: AttributePathRecord, ComponentMask: 0x340c}.Marshal())
	f.Add(MAD{Method: MethodGetTableResponse, Stride: 56, Data: make([]byte, 300)}.Marshal())
	f.Fuzz(func(t *testing.T, b []byte) {
		mad, err := ParseMAD(b)
		if err != nil {
			return
		}
		for _, record := range mad.Records() {
			if len(record) != mad.Stride {
				t.Fatalf("a record of %d bytes at stride %d", len(record), mad.Stride)
			}
		}
		wire := mad.Marshal()
		if again, err := ParseMAD(wire); err != nil || !bytes.Equal(again.Marshal(), wire) || !bytes.HasPrefix(again.Data, mad.Data) {
			t.Fatalf("%+v came back as %+v, %v", mad, again, err)
		}
	})
}
