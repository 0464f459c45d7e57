package api

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

func readManual(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestTheManualsExamplesParse(t *testing.T) {
	examples := regexp.MustCompile("(?s)```json\n(.*?)```").FindAllStringSubmatch(readManual(t), -1)
	if len(examples) == 0 {
		t.Fatal("the manual has no examples")
	}
	for _, example := range examples {
		var list struct{ Plugins []json.RawMessage }
		text := []byte(example[1])
		if err := json.Unmarshal(text, &list); err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		if len(list.Plugins) > 0 {
			text = list.Plugins[0]
		}
		mustParse(t, text)
	}
}

func TestTheManualHasEveryKeyAndCode(t *testing.T) {
	manual := readManual(t)
	for _, setting := range new(Config).settings() {
		if key := setting.key; key != "name" && key != "cniVersion" && !strings.Contains(manual, "\n| `"+key+"` |") {
			t.Errorf("no row for the key %q", key)
		}
	}
	for code := CodeNoPort; code <= CodeResources; code++ {
		if !strings.Contains(manual, fmt.Sprintf("\n| %d |", code)) {
			t.Errorf("no row for the code %d", code)
		}
	}
}
