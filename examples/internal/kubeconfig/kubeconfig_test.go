package kubeconfig

import (
	"encoding/base64"
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	server    = "https://127.0.0.1:1"
	validYAML = `apiVersion: v1
kind: Config
current-context: c
contexts:
- {name: c, context: {cluster: c, user: u}}
clusters:
- name: c
  cluster:
    server: ` + server + `
users:
- name: u
  user:
    token: hunter2
`
	validJSON = `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
	"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
	"clusters": [{"name": "c", "cluster": {"server": "` + server + `"}}], "users": [{"name": "u", "user": {"token": "hunter2"}}]}`
)

// encodeUTF16 encodes text as the redirection operator of Windows PowerShell does.
func encodeUTF16(text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"))) {
		data = binary.LittleEndian.AppendUint16(data, unit)
	}
	return string(data)
}

func TestLoadConfig_FileVariants(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	replace := func(from, to string) string { return strings.ReplaceAll(validYAML, from, to) }
	for name, test := range map[string]struct{ text, expectedError string }{
		"plain":               {validYAML, ""},
		"BOM and CRLF":        {"\ufeff" + replace("\n", "\r\n"), ""},
		"UTF-16":              {encodeUTF16(validYAML), ""},
		"comments and dashes": {"# prod\n---\n" + replace("kind: Config", "kind: Config # ours") + "---\n", ""},
		"no final newline":    {strings.TrimSpace(validYAML), ""},
		"JSON":                {validJSON, ""},
		"JSON with a BOM":     {"\ufeff" + validJSON, ""},
		"token as a block":    {replace("token: ", "token: |\n      "), ""},
		"padded server":       {replace(server, `"`+server+` "`), "must be a URL"},
		"no current context":  {replace("current-context: c\n", ""), "pass --context"},
		"unknown context":     {replace("current-context: c", "current-context: prod"), "prod"},
		"empty":               {"", "no kubeconfig"},
		"tabs":                {replace("    server", "\tserver"), "line 9"},
		"base64":              {base64.StdEncoding.EncodeToString([]byte(validYAML)), "base64 -d"},
		"duplicate user":      {validYAML + "- name: u\n  user: {token: hunter2}\n", `duplicate name "u"`},
		"missing CA file":     {replace("    server:", "    certificate-authority: missing.crt\n    server:"), "missing.crt"},
		"too large":           {validYAML + strings.Repeat("\n", maxFileSize), "16 MiB"},
	} {
		path := filepath.Join(t.TempDir(), "config")
		testutil.NoError(t, os.WriteFile(path, []byte(test.text), 0o600))
		switch config, err := loadConfig(path, ""); {
		case test.expectedError == "" && (err != nil || config.Host != server || config.BearerToken != "hunter2"):
			t.Errorf("%s: loadConfig() = %v, %v, expected the server and the token", name, config, err)
		case test.expectedError == "":
		case err == nil || !strings.Contains(err.Error(), test.expectedError) || strings.Contains(err.Error(), "hunter2"):
			t.Errorf("%s: loadConfig() = %v, expected %q and no token", name, err, test.expectedError)
		}
	}
}
