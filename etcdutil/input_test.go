package etcdutil

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/upgrade"
)

// listVariants returns value with the characters that files, shells, lists and web pages add around it.
func listVariants(value string) []string {
	return []string{
		value, value + "\n", "\ufeff" + value + "\r\n", " " + value + "\u00a0", `"` + value + `"`, "'" + value + "'\n",
		"“" + value + "”", value + "\u200b",
	}
}

func assertRejected(t *testing.T, input string, err error, cause string) {
	t.Helper()
	if upgrade.ClassOf(err) != upgrade.Invalid || !strings.Contains(err.Error(), cause) ||
		strings.Contains(err.Error(), "hunter2") {
		t.Errorf("%.60q: expected a validation error with %q, got %.200v", input, cause, err)
	}
}

func newTwoMemberHealth() Health {
	return Health{Members: []Member{
		{
			ID: 13118187214589646828, Name: "cp1", PeerURLs: []string{"https://10.0.0.1:2380"},
			ClientURLs: []string{"https://10.0.0.1:2379"},
		},
		{ID: 0xce28b97bb4d5063, Name: "cp2.example.test", PeerURLs: []string{"https://[2001:db8::2]:2380"}},
	}}
}

func TestFindStrict_AcceptedFormats(t *testing.T) {
	h := newTwoMemberHealth()
	id := h.Members[0].ID.String()
	for expected, texts := range [][]string{
		{
			"cp1", "cp1,", id, id + ",", "0X" + strings.ToUpper(id), "13118187214589646828", "https://10.0.0.1:2380/",
			"10.0.0.1:2380",
		},
		{"ce28b97bb4d5063", "0ce28b97bb4d5063", "HTTPS://[2001:DB8:0::2]:2380"},
	} {
		for _, plain := range texts {
			for _, text := range listVariants(plain) {
				if m, err := h.findStrict(text); err != nil || m.ID != h.Members[expected].ID {
					t.Errorf("findStrict(%q) returned %v, %v", text, m, err)
				}
			}
		}
	}
}

func TestFindStrict_RejectsSimilarText(t *testing.T) {
	h := newTwoMemberHealth()
	id := h.Members[0].ID.String()
	for _, text := range []string{
		"CP1", "node/cp1", "cp1.example.test", "cp1,cp9", "cp1 # the old one", h.Members[0].String(), "cp1=https://10.0.0.1:2380",
		id[:12], id + ", started, cp9", "| " + id + " |", "13118187214589647000", "1.31181872145896E+19", "10.0.0.1",
		"https://10.0.0.1:2379",
	} {
		_, err := h.findStrict(text)
		if assertRejected(t, text, err, ""); errors.Is(err, ReasonNoSuchMember) {
			t.Errorf("findStrict(%q) returned ReasonNoSuchMember", text)
		}
	}
	for text, cause := range map[string]string{
		"cp2": "resembles cp2.example.test", "https://root:hunter2@cp1:2380": "user or password", "\r\n": "peer URL is required",
		strings.Repeat("x", 1<<20): "must be at most 65536 bytes",
	} {
		_, err := h.findStrict(text)
		assertRejected(t, text, err, cause)
		if name := (Remove{Member: text}).Name(); strings.Contains(name, "hunter2") || len(name) > 100 {
			t.Errorf("the step is named %.100q", name)
		}
	}
	for _, text := range []string{"cp10", "cp3.example.test", "0xabc", "13118187214589", "https://10.0.0.3:2380"} {
		if _, err := h.findStrict(text); !errors.Is(err, ReasonNoSuchMember) {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func FuzzFindStrict_ReturnsMemberOrInvalid(f *testing.F) {
	f.Add("cp1", uint64(7))
	f.Add("13118187214589647000", uint64(1<<63))
	f.Fuzz(func(t *testing.T, text string, id uint64) {
		h := newTwoMemberHealth()
		m, err := h.findStrict(text)
		if (err == nil) != (m.ID != 0) || err != nil && upgrade.ClassOf(err) != upgrade.Invalid {
			t.Fatalf("findStrict(%q) returned %v, %v", text, m, err)
		}
		h.Members = []Member{{ID: ID(max(id, 1)), Name: text}}
		if m, err := h.Find("0x" + h.Members[0].ID.String()); err != nil || m.ID != h.Members[0].ID {
			t.Fatalf("%s is not found by its ID: %v", h.Members[0], err)
		}
	})
}

func TestNewcomer_InputFormats(t *testing.T) {
	h := clusterModel("V").buildHealth()
	flags := func(name, url string) []string {
		var actual []string
		add := Add{Cluster: &Cluster{}, New: Newcomer{
			Name: name, PeerURL: url, Start: func(_ context.Context, j Join) error { actual = j.Flags(); return nil },
		}}
		d, err := add.proposeStart(h, upgrade.State{RunID: "run"}, Member{})
		if err != nil || d.Action.Run(t.Context()) != nil {
			t.Fatalf("%q at %q: %v", name, url, err)
		}
		return actual
	}
	expected, urls := flags("cp4", "https://cp4:2380"), listVariants("HTTPS://cp4:2380/")
	for i, name := range listVariants("cp4") {
		if diff := cmp.Diff(expected, flags(name, urls[i])); diff != "" {
			t.Errorf("%q at %q:\n%s", name, urls[i], diff)
		}
	}
	for cause, conn := range map[string]Newcomer{
		"white space":       {Name: "cp 4", PeerURL: "https://cp4:2380"},
		"control character": {Name: "cp\x004", PeerURL: "https://cp4:2380"},
		"at most 512 bytes": {Name: strings.Repeat("n", 513), PeerURL: "https://cp4:2380"},
		"is not an http://": {PeerURL: "cp4=https://cp4:2380"},
		"must have a port":  {PeerURL: "https://cp4"},
		"wildcard address":  {PeerURL: "https://0.0.0.0:2380"},
		"user or password":  {PeerURL: "https://root:hunter2@cp4:2380"},
	} {
		_, err := Add{New: conn}.Next(t.Context(), upgrade.State{})
		assertRejected(t, conn.Name+conn.PeerURL, err, cause)
	}
}

func TestTrimPath_InputFormats(t *testing.T) {
	for _, path := range []string{"/backups/etcd.db", "/backups/Bob's, old/etcd.db"} {
		for _, text := range listVariants(path) {
			r := Restore{Snapshot: text, Members: []RestoreMember{{DataDir: text}}}.normalize()
			if diff := cmp.Diff([]string{path, path, "snapshot etcd to " + path},
				[]string{r.Snapshot, r.Members[0].DataDir, Snapshot{Path: text}.Name()}); diff != "" {
				t.Errorf("%q:\n%s", text, diff)
			}
		}
	}
	for text, cause := range map[string]string{
		"~/etcd.db": "unexpanded ~", "a.db\nb.db": "control character",
		strings.Repeat("a/", 3000): "at most 4096 bytes", "-----BEGIN KEY----- hunter2": "PEM text",
	} {
		_, saving := Snapshot{Path: text}.Next(t.Context(), upgrade.State{})
		_, verifying := VerifySnapshot(t.Context(), nil, text)
		_, loading := LoadTLS(t.Context(), nil, TLSFiles{CA: text})
		for _, err := range []error{saving, verifying, loading} {
			assertRejected(t, text, err, cause)
		}
	}
}

func TestNew_TrimsCredentials(t *testing.T) {
	c, err := New(Config{Endpoints: []string{"a"}, User: "\ufeff\"root\"\n", Password: "\ufeff 'pass, word' \r\n"})
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]string{"root", " 'pass, word' "}, []string{c.config.User, c.config.Password}); diff != "" {
		t.Error(diff)
	}
}

func TestLoadTLS_PEMFormats(t *testing.T) {
	pki, other := etcdtest.NewPKI(t), etcdtest.NewPKI(t)
	read := func(path string) string {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	write := func(text string) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	cert, key := read(pki.Cert), read(pki.Key)
	expected := pki.Client()
	expected.RootCAs.AppendCertsFromPEM([]byte(read(other.CA)))
	replacing := func(from, to string) func(string) string {
		return func(s string) string { return strings.ReplaceAll(s, from, to) }
	}
	for name, save := range map[string]func(string) string{
		"CRLF": replacing("\n", "\r\n"), "CR": replacing("\n", "\r"), "indented": replacing("\n", "\n    "),
		"one line":                 replacing("\n", " "),
		"joined without a newline": replacing("-\n-", "--"), "each with a BOM": replacing("-----BEGIN", "\ufeff-----BEGIN"),
		"with OpenSSL's notes": replacing("-----BEGIN", "Bag Attributes\nsubject=CN = etcd\n-----BEGIN"),
		"quoted":               func(s string) string { return `"` + strings.TrimSpace(s) + `"` },
		"UTF-16": func(s string) string {
			data, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+s)))
			return string(data)
		},
	} {
		both := write(save(cert + key))
		actual, err := LoadTLS(t.Context(), nil,
			TLSFiles{CA: write(save(read(other.CA)+read(pki.CA))) + "\n", Cert: both, Key: `"` + both + `"`})
		if err != nil || !actual.RootCAs.Equal(expected.RootCAs) ||
			!cmp.Equal(expected.Certificates[0].Certificate, actual.Certificates[0].Certificate) {
			t.Errorf("%s: not the same certificates: %v", name, err)
		}
	}
	der, _ := pem.Decode([]byte(key))
	for cause, text := range map[string]string{
		"in DER":                string(der.Bytes),
		"base64 first":          base64.StdEncoding.EncodeToString([]byte(key)),
		"no PEM block":          "",
		"truncated":             key[:len(key)/2],
		"not base64":            strings.ReplaceAll(key, "\n", `\n`),
		"encrypted":             strings.ReplaceAll(key, "PRIVATE", "ENCRYPTED PRIVATE"),
		"does not match":        read(other.Key),
		"rather than a key":     cert,
		"larger than the limit": key + strings.Repeat("\n", maxPEMSize),
	} {
		_, err := LoadTLS(t.Context(), nil, TLSFiles{Cert: pki.Cert, Key: write(text)})
		assertRejected(t, cause, err, cause)
	}
}

func TestIsConnectionRefused_MatchesErrnoOnly(t *testing.T) {
	for cause, expected := range map[error]bool{
		syscall.ECONNREFUSED:                              true,
		fmt.Errorf("connectex: %w", syscall.Errno(10061)): true,
		errors.New("proxy: connection refused"):           false,
	} {
		c, err := New(Config{
			Endpoints: []string{"a"}, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, cause },
		})
		if err == nil {
			_, err = ObserveHealth(t.Context(), c, HealthOptions{})
		}
		if !errors.Is(err, ReasonUnreachable) || isConnectionRefused(err) != expected {
			t.Errorf("%v: expected refused %t, got %v", cause, expected, err)
		}
	}
}
