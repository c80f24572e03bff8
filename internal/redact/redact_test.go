package redact_test

import (
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/redact"
)

func TestString_MasksOnlyCredentials(t *testing.T) {
	// An empty value means that the text is unchanged.
	for text, expected := range map[string]string{
		"postgres://u:p@ss/word@db:5432/k":                      "postgres://u:***@db:5432/k",
		"mysql://u:secret@tcp(db:3306)/k":                       "mysql://u:***@tcp(db:3306)/k",
		"u:secret@unix(/s)/k":                                   "u:***@unix(/s)/k",
		"--oidc-client-secret=abc --v=2":                        "--oidc-client-secret=*** --v=2",
		`{"password": "abc"}`:                                   `{"password": "***"}`,
		"client-key-data: abc":                                  "client-key-data: ***",
		"Authorization: Bearer abcdefgh123":                     "Authorization: Bearer ***",
		"join abcdef.0123456789abcdef now":                      "join *** now",
		"got eyJhbGci.eyJzdWIi.c2ln":                            "got ***",
		"-----BEGIN EC PRIVATE KEY-----\nabc":                   "***",
		"https://10.0.0.1:6443/readyz answers 500":              "",
		"registry.example.test:5000/etcd@sha256:abc is missing": "",
		`duplicate name "me" in list: [{me {abc}}]`:             `duplicate name "me"`,
		"kubeadm join --certificate-key 0a1b --v=2":             "kubeadm join --certificate-key *** --v=2",
		"+ k3s agent --token 'a b' --debug":                     "+ k3s agent --token *** --debug",
		"k3s --agent-token hunter":                              "k3s --agent-token ***",
		"kind: x\n  token: two words\nnext: y":                  "kind: x\n  token: ***\nnext: y",
		"sh exited with status 1: password: hunter":             "sh exited with status 1: password: ***",
		"failed: token: hunter [HookFailed]":                    "failed: token: *** [HookFailed]",
		"using token: hunter2 to join":                          "using token: *** to join",
		"user: {token: hunter, name: a}":                        "user: {token: ***, name: a}",
		`{"access_token":"a \" b","name":"c"}`:                  `{"access_token":"***","name":"c"}`,
		"etcdctl --user root:p@ss:w get k":                      "etcdctl --user root:*** get k",
		"etcdctl --user='root:a b' get k":                       "etcdctl --user='root:***' get k",
		"curl -u admin:hunter https://lb":                       "curl -u admin:*** https://lb",
		"postgres://u@h/db&password=hunter":                     "postgres://u@h/db&password=***",
		"AWS_SECRET_ACCESS_KEY=hunter":                          "AWS_SECRET_ACCESS_KEY=***",
		"open /var/lib/server/token: denied":                    "",
		"read the token: no such file or directory":             "",
		"token: no such file or directory":                      "",
		"node-token: permission denied, password: hunter":       "node-token: permission denied, password: ***",
		"token: two words":                                      "token: ***",
		"token: no such file\ntoken: hunter":                    "token: no such file\ntoken: ***",
		"  token: no such file":                                 "  token: ***",
		"--token --debug --user admin":                          "",
		"--token-auth-file=/etc/tokens":                         "",
	} {
		if expected == "" {
			expected = text
		}
		if got := redact.String(text); got != expected || redact.String(got) != got {
			t.Errorf("String(%q) = %q, expected %q, also when masked twice", text, got, expected)
		}
	}
}

func TestFormatSubject_QuotesOnlyIfMessageWouldBeMasked(t *testing.T) {
	for _, test := range []struct{ subject, message, expected string }{
		{"token", "not a backup file", "'token'"},
		{"file node-token", "3 rows are missing", "'file node-token'"},
		{"server token", "does not match the data", "server token"},
		{"/var/lib/token", "empty", "/var/lib/token"},
		{"backup.db", "password: hunter", "backup.db"},
	} {
		subject := redact.FormatSubject(test.subject, test.message)
		text := subject + ": " + redact.String(test.message)
		if subject != test.expected || redact.String(text) != text {
			t.Errorf("expected subject %s and an unchanged message, got %q", test.expected, redact.String(text))
		}
	}
}

func TestLineWriter_MasksAcrossWrites(t *testing.T) {
	const input = "join --token hunter\r\n-----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY-----\n\npassword: p"
	const expected = "w1: join --token ***\nw1: ***\nw1: \nw1: password: ***\n"
	var output strings.Builder
	w := redact.LineWriter{Output: &output, Prefix: "w1: "}
	for index := range len(input) {
		_, _ = w.Write([]byte{input[index]})
	}
	if w.Flush(); output.String() != expected {
		t.Errorf("got %q, expected %q", output.String(), expected)
	}
}

func FuzzString_MasksPasswordInURL(f *testing.F) {
	f.Add("dial ", "p@ss/w:rd", ": refused")
	f.Fuzz(func(t *testing.T, before, password, after string) {
		const mark = "zq7mark"
		password = strings.Join(strings.Fields(password), "") + mark
		got := redact.String(before + " postgres://kine:" + password + "@db:5432/kine " + after)
		if strings.Contains(got, mark) && !strings.Contains(before+" "+after, mark) {
			t.Errorf("the password is not masked in %q", got)
		}
	})
}
