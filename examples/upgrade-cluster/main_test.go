package main

import (
	"crypto/ed25519"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/examples/internal/calltest"
	"github.com/quorate-go/quorate/examples/internal/inventory"
)

const sample = `# The test cluster.
version: v1.34.3
ssh: {user: admin, config: none, key: key, knownHosts: known}
controlPlanes:
  - {name: cp1, address: "127.0.0.1:1"}
`

// The tests in internal/testing/e2e/rollout run the program against a real cluster.
func TestRun_RejectsInvalidInventory(t *testing.T) {
	dir := t.TempDir()
	writeFile := func(name, text string) string {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(dir, name)
	}
	key, err := ssh.MarshalPrivateKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), "")
	if err != nil {
		t.Fatal(err)
	}
	writeFile("key", string(pem.EncodeToMemory(key)))
	writeFile("known", "")
	calltest.Run(t, "upgrade-cluster", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: upgrade-cluster"},
		{Args: "", ExpectedCode: 2, ExpectedOutput: "one inventory"},
		{Args: writeFile("empty", "# nothing\n"), ExpectedCode: 2, ExpectedOutput: "field version is required"},
		{Args: writeFile("misspelt", sample+"worker: []\n"), ExpectedCode: 2, ExpectedOutput: `line 6: unknown key "worker"`},
		{Args: writeFile("repeated", sample+"version: v1.34.4\n"), ExpectedCode: 2, ExpectedOutput: "already defined"},
		{Args: writeFile("two", sample+"---\n"+sample), ExpectedCode: 2, ExpectedOutput: "one YAML document"},
		{Args: writeFile("large", strings.Repeat("#", inventory.MaxSize+1)), ExpectedCode: 2, ExpectedOutput: "FileTooLarge"},
		{Args: writeFile("minor", strings.Replace(sample, "v1.34.3", "1.34", 1)), ExpectedCode: 2, ExpectedOutput: "with a patch version"},
		{Args: writeFile("twice", sample+"  - {name: cp1}\n"), ExpectedCode: 2, ExpectedOutput: `got "cp1" twice`},
		{Args: writeFile("no-hook", sample+"workers: [{name: w1}]\n"), ExpectedCode: 2, ExpectedOutput: "InstallKubelet is required"},
		{Args: writeFile("latest", strings.Replace(sample, "v1.34.3", "latest", 1)), ExpectedCode: 2, ExpectedOutput: `"latest"`},
		{Args: writeFile("user", strings.Replace(sample, "127.0.0.1", "admin@127.0.0.1", 1)), ExpectedCode: 2,
			ExpectedOutput: "cp1: the SSH address must have the form"},
		{Args: writeFile("tabs", strings.Replace(sample, "  - ", "\t- ", 1)), ExpectedCode: 2, ExpectedOutput: "line 5"},
		{Args: writeFile("config", sample+"kubeadmConfig: known\n"), ExpectedCode: 1, ExpectedOutput: "UpgradeConfiguration is empty"},
		{Args: writeFile("blank", sample+"here: {takeOut: ' ', putBack: 'true'}\n"), ExpectedCode: 2,
			ExpectedOutput: "TakeOut is required"},
		{Args: writeFile("half", sample+"here: {takeOut: 'true'}\n"), ExpectedCode: 2, ExpectedOutput: "PutBack is required"},
		{Args: writeFile("unknown", strings.Replace(sample, "known}", "missing}", 1)), ExpectedCode: 2, ExpectedOutput: "known hosts"},
		{Args: writeFile("good", sample) + " --dry-run", ExpectedCode: 1, ExpectedOutput: "out of order"},
	})
}
