package nodehealth_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

func TestParseName_NormalizesOrRejects(t *testing.T) {
	for _, text := range []string{
		"w1.lab", "W1.Lab", " w1.lab\r\n", "\uFEFFw1.lab", `"w1.lab"`, "'w1.lab'\n", "“w1.lab”\u00a0", "node/w1.lab",
		"nodes/w1.lab",
	} {
		if got, err := nodehealth.ParseName(text); got != "w1.lab" || err != nil {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}
	for _, text := range []string{
		"", `""`, "node/", "pod/w1", "w1 w2", "w1,w2", "w1\nw2", "w_1", "w1 # worker", strings.Repeat("w", 254),
		strings.Repeat("w", 1<<20),
	} {
		if _, err := nodehealth.ParseName(text); !errors.Is(err, upgrade.ReasonBadInput) ||
			!strings.Contains(err.Error(), "1 to 253") || len(err.Error()) > 500 {
			t.Errorf("%.20q: got %.600v", text, err)
		}
	}
}

func FuzzParseName(f *testing.F) {
	f.Add("'node/W1'\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		name, err := nodehealth.ParseName(text)
		if err != nil {
			return
		}
		if reparsed, _ := nodehealth.ParseName(name); reparsed != name || len(validation.IsDNS1123Subdomain(name)) > 0 ||
			!strings.Contains(strings.ToLower(text), name) {
			t.Errorf("%q parses as %q, which parses as %q", text, name, reparsed)
		}
	})
}

func ExampleParseName() {
	fmt.Println(nodehealth.ParseName("node/Worker-1\r\n"))
	// Output: worker-1 <nil>
}
