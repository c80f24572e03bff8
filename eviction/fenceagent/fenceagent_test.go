//go:build unix

package fenceagent_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/fenceagent"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// These tests use scripts for the results that real agents cannot be made to produce.
// Those in internal/testing/e2e/fencers run Debian's agents.

const scriptPrefix = `#!/bin/sh
cat >"$0.input"
if grep -qx action=metadata "$0.input"; then
	echo '<resource-agent name="fence_test"><parameters><parameter name="password"/><parameter name="missing_as_off"/>
<parameter name="plug"/><parameter name="flag"><content type="boolean"/></parameter>
<parameter name="default-on"><content type="boolean" default="1"/></parameter>
</parameters><actions><action name="status"/></actions></resource-agent>'
	exit
fi
`

func newFencer(t *testing.T, script string, options map[string]string) (fencer *fenceagent.Fencer, path string) {
	path = filepath.Join(t.TempDir(), "fence $(test)")
	testutil.NoError(t, os.WriteFile(path, []byte(scriptPrefix+script), 0o700))
	return &fenceagent.Fencer{ConfirmDelay: time.Millisecond, Lookup: func(context.Context, eviction.Machine) (fenceagent.Agent, error) {
		return fenceagent.Agent{Program: path, Options: options}, nil
	}}, path
}

func TestFencer_ExitStatusAndOutputMustAgree(t *testing.T) {
	for script, expected := range map[string]string{
		"echo Status: ON":                    "off=false <nil>",
		"echo Status: OFF; exit 2":           "off=true <nil>",
		"echo usage >&2; exit 2":             "status 2: usage",
		"true":                               "status 0: it printed no valid result",
		"echo Status: OFF":                   "status 0",
		"echo Status: OFF; exit 1":           "status 1",
		"echo Status: OFF; kill -KILL $$":    "status 137",
		"echo 0 DEBUG: aHVudGVy >&2; exit 1": "no valid result",
		"echo 0 ERROR: hunter2 is wrong >&2; echo x >&2; false": "status 1: *** is wrong",
	} {
		fencer, _ := newFencer(t, script, map[string]string{"password": "hunter2"})
		proof, err := fencer.IsOff(t.Context(), eviction.Machine{})
		if actual := fmt.Sprintf("off=%t %v", proof.Off, err); !strings.Contains(actual, expected) || err != nil && proof.Off {
			t.Errorf("%q: got %q, expected %q", script, actual, expected)
		}
	}
}

func TestFencer_PassesOptionsOnlyOnStandardInput(t *testing.T) {
	options := map[string]string{"password": ` "$(hunter2)" %s\n`, "flag": "false", "default_on": "no"}
	fencer, path := newFencer(t, `{ env; echo "$@"; } | grep -q hunter2 && exit 1; true`, options)
	testutil.NoError(t, fencer.PowerOff(t.Context(), eviction.Machine{}))
	testutil.ExpectEqual(t, "input", "default-on=no\npassword=\""+options["password"]+"\"\naction=off\n",
		string(testutil.Must(os.ReadFile(path+".input"))))
}

func TestFencer_RejectsOptionsBeforeTheAction(t *testing.T) {
	for name, value := range map[string]string{
		"pasword": "hunter2", "password": "hunter2\naction=reboot", "action": "reboot", "missing-as-off": "1", "flag": "hunter2",
		"plug": "",
	} {
		fencer, path := newFencer(t, "true", map[string]string{name: value})
		err := fencer.PowerOff(t.Context(), eviction.Machine{})
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), name) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("option %s: got %v, expected BadInput with the name and without the value", name, err)
		}
		testutil.ExpectEqual(t, "last input", "action=metadata\n", string(testutil.Must(os.ReadFile(path+".input"))))
	}
}
