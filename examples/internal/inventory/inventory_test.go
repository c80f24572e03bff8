package inventory

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"
)

const sample = `# The test cluster.
version: v1.34.3
ssh: {user: admin, config: none, key: key, knownHosts: known}
controlPlanes:
  - {name: cp1, address: "127.0.0.1:1"}
`

func TestParse_AcceptsEquivalentEncodings(t *testing.T) {
	expected, err := parse([]byte(sample))
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		"\ufeff" + sample, strings.ReplaceAll(sample, "\n", "\r\n"), "---\n" + sample + "---\n", strings.TrimSpace(sample),
		strings.Replace(sample, "v1.34.3", "1.34.3", 1), strings.Replace(sample, "v1.34.3", `" v1.34.3 "  # ours`, 1),
		"\xff\xfe" + strings.Join(strings.Split(sample, ""), "\x00") + "\x00",
	} {
		actual, err := parse([]byte(text))
		if diff := cmp.Diff(expected, actual); err != nil || diff != "" {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
}

func TestParse_RejectsTags(t *testing.T) {
	for _, value := range []string{"! kubectl get x", "!kubectl get x", "!!str x", "&a ! kubectl get x", "! 'kubectl get x'"} {
		_, err := parse([]byte(sample + "here:\n  gate: " + value + "\n"))
		if err == nil || !strings.Contains(err.Error(), `line 7: YAML reads a leading "!" as a tag`) {
			t.Errorf("%s: got error %v, expected one that names the tag and its line", value, err)
		}
	}
	for value, expected := range map[string]string{
		`"! kubectl get x"`: "! kubectl get x", "|\n    ! kubectl get x": "! kubectl get x\n", "test ! -e x # note!": "test ! -e x",
	} {
		if in, err := parse([]byte(sample + "here:\n  gate: " + value + "\n")); err != nil || in.Here.Gate != expected {
			t.Errorf("%s: got %q and error %v, expected %q", value, in.Here.Gate, err, expected)
		}
	}
}

func FuzzInventory(f *testing.F) {
	f.Add(sample)
	f.Fuzz(func(t *testing.T, text string) {
		in, err := parse([]byte(text))
		if err != nil {
			return
		}
		saved, err := yaml.Marshal(in)
		again, decodeErr := parse(saved)
		if err != nil || decodeErr != nil || again.Version != in.Version || len(again.Workers) != len(in.Workers) {
			t.Errorf("%+v was decoded again as %+v: %v, %v", in, again, err, decodeErr)
		}
	})
}
