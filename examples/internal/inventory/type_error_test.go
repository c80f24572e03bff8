package inventory

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestDecode_NamesTheExpectedKeys(t *testing.T) {
	for _, test := range []struct {
		result         any
		text, expected string
	}{
		{new(K3sFile), "workers: []", `line 1: unknown key "workers"; expected one of version, binaries, drain, servers, agents, ssh, onNode`},
		{new(K3sFile), "agents:\n- {nme: a1}\n- a2", `line 2: unknown key "nme"; expected one of name, address, service` + "\n" +
			"line 3: expected a mapping with the keys name, address, service"},
		{new(File), "ssh: {knownhosts: a}", `line 1: unknown key "knownhosts"; expected one of user, key, config, knownHosts`},
		{new(File), "workers: {name: w1}", "line 1: expected a list of mappings with the keys name, address"},
		{new(File), "maxUnavailable: two", "line 1: cannot unmarshal !!str `two` into int"},
	} {
		if diff := cmp.Diff(test.expected, fmt.Sprint(decode([]byte(test.text), test.result))); diff != "" {
			t.Errorf("error for %q (-expected +actual):\n%s", test.text, diff)
		}
	}
}
