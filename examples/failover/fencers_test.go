package main

import (
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/fenceagent"
	"github.com/quorate-go/quorate/internal/testing/bmctest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// writeFencersFile writes text, and the files that fencers.yaml names as Windows saves them.
func writeFencersFile(t *testing.T, bmc *bmctest.Redfish, text string) string {
	directory := t.TempDir()
	testutil.NoError(t, os.Mkdir(filepath.Join(directory, "secrets"), 0o700))
	for name, content := range map[string]string{
		"fencers.yaml": text, "secrets/w1": bmctest.Password + "\n", "secrets/w2": "ipmi\n",
		"bmc-ca.crt": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: bmc.Certificate().Raw})),
	} {
		content = "\uFEFF" + strings.ReplaceAll(content, "\n", "\r\n")
		testutil.NoError(t, os.WriteFile(filepath.Join(directory, name), []byte(content), 0o600))
	}
	return filepath.Join(directory, "fencers.yaml")
}

func TestReadFencersFile_Sample(t *testing.T) {
	var power bmctest.Switch
	bmc := bmctest.StartRedfish(t, &power)
	sample := strings.NewReplacer("https://192.0.2.11", bmc.URL, "username: fencer\n", "username: "+bmctest.Username+"\n").
		Replace(string(testutil.Must(os.ReadFile("fencers.yaml"))))
	file, err := readFencersFile(t.Context(), writeFencersFile(t, bmc, sample))
	testutil.NoError(t, err)
	_, powerOff := file.newFencing()
	testutil.NoError(t, powerOff(t.Context(), eviction.Machine{Name: "w1"}))
	testutil.ExpectEqual(t, "power of w1", false, power.IsOn())
	testutil.ExpectEqual(t, "agent of w2", fenceagent.Agent{Program: "fence_ipmilan", Options: map[string]string{
		"ip": "192.0.2.12", "username": "fencer", "lanplus": "true", "password": "ipmi",
	}}, testutil.Must(file.lookUpAgent(t.Context(), eviction.Machine{Name: "w2"})))
}

func TestReadFencersFile_RejectsInvalidInput(t *testing.T) {
	bmc := bmctest.StartRedfish(t, new(bmctest.Switch))
	const valid = `url: "https://127.0.0.1", username: u, passwordFile: secrets/w1`
	for text, expected := range map[string]string{
		"":                                     "must not be empty",
		"nodes: {a: }":                         "exactly one",
		"nodes: {a: {redfish: {password: x}}}": "field password not found",
		"nodes: {a: {redfish: {username: u}}}": "passwordFile is required",
		"nodes: {a: {redfish: {passwordFile: secrets/w1}}}":                        "BMC.URL",
		"nodes: {a: {redfish: {" + valid + ", caFile: secrets/w1}}}":               "no certificate",
		"nodes: {a: {redfish: {" + valid + "}}, b: {redfish: {" + valid + "}}}":    "same device as node a",
		"nodes: {a: {agent: {program: p}}, b: {agent: {program: p}}}":              "same device as node a",
		"nodes: {a: {agent: {program: p, optionFiles: {password: missing-file}}}}": "missing-file",
	} {
		if _, err := readFencersFile(t.Context(), writeFencersFile(t, bmc, text)); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%q: got %v, expected an error with %q", text, err, expected)
		}
	}
}
