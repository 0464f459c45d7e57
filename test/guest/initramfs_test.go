package guest

import (
	"os/exec"
	"strings"
	"testing"
)

func TestQuote(t *testing.T) {
	words := []string{"-test.run=^(A|B)$", "it's", "", "$HOME `id` \\ \"x\"\n*"}
	got, err := exec.Command("sh", "-c", `printf '%s|' `+quote(words...)).Output()
	if want := strings.Join(words, "|") + "|"; string(got) != want || err != nil {
		t.Errorf("got %q and error %v, want %q", got, err, want)
	}
}
