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
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const sample = `version: v1.37.4+k3s1
binaries: [{path: k3s, checksums: sums}]
ssh: {user: admin, config: none, key: key, knownHosts: known}
servers: [{name: s1, address: "127.0.0.1:1"}]
`

// The tests in internal/testing/e2e/k3s run the program against the stand-in.
func TestRun_RejectsInvalidInventory(t *testing.T) {
	directory := t.TempDir()
	writeFile := func(name, text string) string {
		testutil.NoError(t, os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600))
		return filepath.Join(directory, name)
	}
	writeFile("key", string(pem.EncodeToMemory(testutil.Must(ssh.MarshalPrivateKey(ed25519.NewKeyFromSeed(make([]byte, 32)), "")))))
	writeFile("known", "")
	writeFile("sums", "\ufeff"+strings.Repeat("0", 64)+"  k3s\r\n")
	config := writeFile("config", "{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c}}], "+
		"clusters: [{name: c, cluster: {server: 'https://127.0.0.1:1'}}]}")
	newCall := func(name, text string, code int, output string) calltest.Call {
		return calltest.Call{Args: writeFile(name, text) + " --kubeconfig " + config, ExpectedCode: code, ExpectedOutput: output}
	}
	calltest.Run(t, "upgrade-k3s", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: upgrade-k3s"},
		{Args: "", ExpectedCode: 2, ExpectedOutput: "one inventory"},
		newCall("empty", "# nothing\n", 2, "field version is required"),
		newCall("unknown-field", sample+"workers: []\n", 2, `line 5: unknown key "workers"`),
		newCall("drain", sample+"drain: evict\n", 2, `got "evict"`),
		newCall("no-digest", strings.Replace(sample, ", checksums: sums", "", 1), 2, "exactly one of sha256 and checksums"),
		newCall("install", sample+"onNode: {install: 'true'}\n", 2, "Binaries must be empty"),
		newCall("no-binary", sample, 1, filepath.Join(directory, "k3s")),
	})
}
